"""GGUF files of diffusion models. Their blocks have no exact form in quanto, so they are decoded."""

import math
from collections.abc import Callable
from typing import cast

import torch
from torch import Tensor

from .._entries.lazy import Lazy, decoded
from .._errors import CheckpointError
from .._files.gguf_files import BLOCKS, Blocks, gguf_package
from .checkpoint import Checkpoint
from .interface import ForeignFormat, StoredWeight, not_read

# llama.cpp renames a language model's tensors, and also reorders the rows of some.
_LLAMA_CPP_KEY = "token_embd.weight"


def is_gguf(checkpoint: Checkpoint) -> bool:
    return any(BLOCKS in file.siblings for file in checkpoint.files.values())


def _blocks_in(checkpoint: Checkpoint) -> dict[str, Blocks]:
    found = (cast(dict[str, Blocks], file.siblings.get(BLOCKS, {})) for file in checkpoint.files.values())
    return {key: blocks for listed in found for key, blocks in listed.items() if key in checkpoint}


class GgufFormat(ForeignFormat):
    name = "GGUF"

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        self._blocks = _blocks_in(checkpoint)

    @staticmethod
    def claims(checkpoint: Checkpoint) -> bool:
        return is_gguf(checkpoint) and (_LLAMA_CPP_KEY in checkpoint or bool(_blocks_in(checkpoint)))

    def weights(self) -> dict[str, StoredWeight]:
        if _LLAMA_CPP_KEY in self.checkpoint:
            raise not_read(self.checkpoint, "llama.cpp GGUF", f"it has {_LLAMA_CPP_KEY}, so it is no diffusion model")
        return {
            key: StoredWeight((key,), f"GGUF {kind}", shape, torch.float16)
            for key, (kind, shape) in self._blocks.items()
        }

    def read(self, key: str, stored: StoredWeight, dtype: torch.dtype) -> Lazy:
        path, blocks = self.checkpoint.location.path, self.tensor(key)
        gguf = gguf_package(path)
        kind = gguf.GGMLQuantizationType[self._blocks[key].kind]

        def decode(rows: Tensor) -> Tensor:
            try:
                return torch.from_numpy(gguf.dequantize(rows.numpy(), kind))
            except NotImplementedError:
                raise CheckpointError(
                    f"{path}: the gguf package cannot decode {key}, which is {kind.name}. Upgrade it, or use a file of "
                    "another type."
                ) from None

        def start() -> Callable[[slice], Tensor]:
            whole = blocks.read()
            return lambda rows: decode(whole[rows])

        shape = blocks.shape[0], math.prod(stored.shape) // blocks.shape[0]
        return decoded(str(stored.scheme), shape, dtype, start).reshaped(stored.shape)
