"""`torch.ops.qrepack`: the native kernels as torch operators.

Each operator is a function that allocates its output, and one that fills it. The first alone is the fake kernel.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from .._errors import LayoutError
from . import native
from .formats import FORMATS, PLAIN
from .native import buffer, lib

_library = torch.library.Library("qrepack", "DEF")
_Output = TypeVar("_Output")


def _define(schema: str, allocate: Callable[..., _Output], fill: Callable[..., None]) -> Callable[..., _Output]:
    name = schema.partition("(")[0]

    def kernel(*arguments: Any) -> _Output:
        dense = [argument.contiguous() if isinstance(argument, Tensor) else argument for argument in arguments]
        output = allocate(*dense)
        try:
            fill(output, *dense)
        except ValueError as error:
            raise LayoutError(f"The weight's tensors do not fit its shape: {error}. Is it the right qtype?") from None
        return output

    _library.define(schema)
    _library.impl(name, kernel, "CPU")
    torch.library.register_fake(f"qrepack::{name}", allocate, lib=_library)
    operator: Callable[..., _Output] = getattr(torch.ops.qrepack, name).default
    return operator


def _stored(tensor: Tensor, format: str) -> lib.Stored:
    return lib.Stored(buffer(tensor), FORMATS[format].native)


def _scales(scale: Tensor, scale_format: str, shift: Tensor | None, shift_format: str) -> lib.Scales:
    if scale.dtype not in native.FLOAT_TYPES or (shift is not None and shift.dtype not in (scale.dtype, torch.uint8)):
        raise ValueError("scales must be bfloat16, float16 or float32, and shifts the same or uint8")
    shifts = None if shift is None else _stored(shift, shift_format)
    zero_points = shift is not None and shift.dtype == torch.uint8
    return lib.Scales(_stored(scale, scale_format), shifts, native.FLOAT_TYPES[scale.dtype], zero_points)


def _allocate_codes(data: Tensor, source: str, target: str, n: int, k: int) -> Tensor:
    return native.empty(*FORMATS[target].storage(n, k), data.device)


def _fill_codes(output: Tensor, data: Tensor, source: str, target: str, n: int, k: int) -> None:
    lib.repack(_stored(data, source), _stored(output, target), lib.Shape(n, k), native.launch())


repack = _define(
    "repack(Tensor data, str source, str target, SymInt n, SymInt k) -> Tensor", _allocate_codes, _fill_codes
)


def _allocate_scales(
    scale: Tensor, scale_format: str, shift: Tensor | None, shift_format: str, target: str, n: int, groups: int
) -> list[Tensor]:
    format = FORMATS[target]
    count = 1 if shift is None or format.interleaves_scales else 2
    return [native.empty(format.scale_shape(n, groups), scale.dtype, scale.device) for _ in range(count)]


def _fill_scales(
    output: list[Tensor],
    scale: Tensor,
    scale_format: str,
    shift: Tensor | None,
    shift_format: str,
    target: str,
    n: int,
    groups: int,
) -> None:
    source = _scales(scale, scale_format, shift, shift_format)
    target_shift = buffer(output[1] if len(output) == 2 else None)
    lib.convert_scales(source, _stored(output[0], target), target_shift, n, groups, native.launch())


# Gives [scale, shift], or one tensor if the target interleaves them or no shift is passed.
convert_scales = _define(
    "convert_scales(Tensor scale, str scale_format, Tensor? shift, str shift_format, str target, SymInt n, "
    "SymInt groups) -> Tensor[]",
    _allocate_scales,
    _fill_scales,
)


def _allocate_floats(data: Tensor, format: str, scale: Tensor, shift: Tensor, n: int, k: int, groups: int) -> Tensor:
    return native.empty((n, k), scale.dtype, data.device)


def _fill_floats(
    output: Tensor, data: Tensor, format: str, scale: Tensor, shift: Tensor, n: int, k: int, groups: int
) -> None:
    scales = _scales(scale, PLAIN[4].key, shift, PLAIN[4].key)
    lib.dequantize(_stored(data, format), scales, buffer(output), lib.Shape(n, k), groups, native.launch())


dequantize = _define(
    "dequantize(Tensor data, str format, Tensor scale, Tensor shift, SymInt n, SymInt k, SymInt groups) -> Tensor",
    _allocate_floats,
    _fill_floats,
)
