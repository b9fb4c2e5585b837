"""Builds a model from a checkpoint's shapes alone, for work that needs no model class."""

from collections.abc import Mapping
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import nn

from .._files.file_contents import Header
from .._formats.quanto_keys import ACTIVATION_SCALES, tensor_key


class Layer(NamedTuple):
    shape: tuple[int, ...]
    has_bias: bool
    qtype: str = "qint4"
    dtype: torch.dtype = torch.bfloat16


def stand_in(layers: dict[str, Layer], tensors: dict[str, Header]) -> nn.Module:
    """Build a model with these layers and with the tensors that belong to none of them, on `meta`."""
    root = nn.Module()

    def parent_of(name: str) -> tuple[Any, str]:
        module: Any = root
        parts = name.split(".")
        for part, following in pairwise(parts):
            if part not in module._modules:
                module._modules[part] = nn.ModuleList() if following.isdigit() else nn.Module()
            module = module._modules[part]
        return module, parts[-1]

    for name, ((outputs, inputs, *kernel), has_bias, _, dtype) in layers.items():
        parent, last = parent_of(name)
        kind: Any = partial(nn.Conv2d, kernel_size=(kernel[0], kernel[1])) if kernel else nn.Linear
        parent._modules[last] = kind(inputs, outputs, bias=has_bias, device="meta", dtype=dtype)
    for key, header in tensors.items():
        if tensor_key(key).rpartition(".")[0] in layers and tensor_key(key).endswith(
            ("weight", "bias", *ACTIVATION_SCALES)
        ):
            continue
        parent, last = parent_of(key)
        parent._parameters[last] = nn.Parameter(torch.empty(header.shape, dtype=header.dtype, device="meta"), False)
    return root.requires_grad_(False)


def layers_among(headers: Mapping[str, Header], qtype: str = "qint8") -> dict[str, Layer]:
    """Take each float weight of two or four dimensions for a Linear or a Conv2d."""
    return {
        key.removesuffix(".weight"): Layer(header.shape, f"{key[:-6]}bias" in headers, qtype, header.dtype)
        for key, header in headers.items()
        if key.endswith(".weight") and len(header.shape) in (2, 4) and header.dtype.is_floating_point
    }
