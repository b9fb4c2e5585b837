"""How a frozen weight appears in a state dict: its keys, and the shapes and dtypes behind them."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from optimum.quanto import qtypes
from torch import Tensor, nn

from .._core.formats import PLAIN
from .._core.weight import Weight
from .._errors import CheckpointError
from .._model.qmodules import is_qmodule

PACKED_CODES, BYTE_CODES, SCALE, SHIFT = "._data._data", "._data", "._scale", "._shift"
ACTIVATION_SCALES = ("input_scale", "output_scale")
SCALE_DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)


def tensor_key(key: str) -> str:
    """The key of the parameter that a stored tensor is, or is a part of."""
    head, weight, part = key.rpartition("weight._")
    return head + "weight" if weight and "._" + part in (PACKED_CODES, BYTE_CODES, SCALE, SHIFT) else key


@dataclass(frozen=True)
class WeightSpec:
    """What a quantized module expects of its weight."""

    qtype: str
    group_size: int | None
    activation_qtype: str | None

    @classmethod
    def of(cls, module: nn.Module, name: str) -> "WeightSpec | None":
        qmodule: Any = module
        if name != "weight" or not is_qmodule(module) or qmodule.weight_qtype is None:
            return None
        # Only 8-bit weights record the activations' qtype.
        activations = qmodule.activation_qtype if qmodule.weight_qtype.bits == 8 else None
        return cls(qmodule.weight_qtype.name, qmodule.weight_group_size, activations and activations.name)

    @classmethod
    def of_weight(cls, weight: Weight) -> "WeightSpec":
        return cls(weight.qtype, weight.group_size, weight.activation_qtype)

    @property
    def bits(self) -> int:
        bits: int = qtypes[self.qtype].bits
        return bits

    def keys(self, key: str) -> tuple[str, ...]:
        """The codes' key first."""
        suffixes = (BYTE_CODES, SCALE) if self.bits == 8 else (PACKED_CODES, SCALE, SHIFT)
        return tuple(key + suffix for suffix in suffixes)

    def describes(self, weight: Weight) -> bool:
        return self == WeightSpec.of_weight(weight)

    def assemble(self, key: str, tensors: Mapping[str, Tensor], skeleton: Tensor) -> Weight:
        """A plain weight over the checkpoint's own tensors, once they are found to fit."""
        shape = skeleton.shape
        unpacked = shape if self.group_size is None else (math.prod(shape) // self.group_size, self.group_size)
        scale_shapes = [(unpacked[0], *[1] * (len(unpacked) - 1))]
        if unpacked[0] == 1:  # quanto has no axis to keep here, and reduces over others.
            scale_shapes.append(() if self.bits == 8 else (*[1] * (len(unpacked) - 1), unpacked[-1]))

        def checked(name: str, shapes: Collection[tuple[int, ...]], dtypes: Collection[torch.dtype]) -> Tensor:
            tensor = tensors[name]
            if tensor.shape in shapes and tensor.dtype in dtypes:
                return tensor
            groups = f" in groups of {self.group_size}" if self.group_size else ""
            raise CheckpointError(
                f"{name}: expected shape {list(next(iter(shapes)))} and dtype {' or '.join(map(str, dtypes))} for a "
                f"{self.qtype} weight of shape {list(shape)}{groups}, found shape {list(tensor.shape)} and dtype "
                f"{tensor.dtype}. Use the model configuration and the quantization map that the checkpoint was "
                "saved with."
            )

        codes_shape = ((unpacked[0] * self.bits + 7) // 8, *unpacked[1:])
        data = checked(self.keys(key)[0], [codes_shape], [qtypes[self.qtype].dtype if self.bits == 8 else torch.uint8])
        scale = checked(key + SCALE, scale_shapes, SCALE_DTYPES)
        shift = None if self.bits == 8 else checked(key + SHIFT, [scale.shape], [scale.dtype, torch.uint8])
        format, stride = PLAIN[self.qtype], skeleton.stride()
        return Weight(data, scale, shift, shape, self.group_size, format, stride, self.activation_qtype)
