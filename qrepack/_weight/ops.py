"""`torch.ops.qrepack`: the native kernels as torch operators.

Each operator is made of two functions: one allocates the output, and the other fills it. The first also serves as the
fake kernel, which gives a tracer the output's shape.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from .._errors import LayoutError
from .._runtime import memory, native
from .._runtime.native import buffer, lib
from .._runtime.torch_private import is_watched
from .packings import PACKINGS
from .torch_quantize import unpacked

_library = torch.library.Library("qrepack", "DEF")
_Output = TypeVar("_Output")
CUDA_ALIGNMENT = 16


def dequantize_bytes(data: Tensor, scale: Tensor) -> Tensor:
    """Dequantize plain 8-bit codes with torch's own operators, for the devices and dtypes that have no kernel."""
    return scale * (data.to(scale.dtype) if data.is_floating_point() else data)


def dequantize_bits(data: Tensor, bits: int, rows: int, scale: Tensor, shift: Tensor) -> Tensor:
    """Dequantize plain packed codes with torch's own operators."""
    codes = unpacked(data, bits, rows)
    if shift.is_floating_point():
        return (scale * codes).sub_(shift)
    return scale * (codes.to(torch.int8) - shift.to(torch.int8))


def aligned(tensor: Tensor) -> Tensor:
    """Return the tensor as a GPU kernel needs it: contiguous, and starting at a multiple of 16 bytes."""
    tensor = tensor.contiguous()
    return tensor.clone() if tensor.data_ptr() % CUDA_ALIGNMENT else tensor


def _define(schema: str, allocate: Callable[..., _Output], fill: Callable[..., None]) -> Callable[..., _Output]:
    name = schema.partition("(")[0]

    def run(launch: lib.Launch, arguments: list[Any]) -> _Output:
        output = allocate(*arguments)
        try:
            fill(launch, output, *arguments)
        except ValueError as error:
            raise LayoutError(f"The weight's tensors do not fit its shape: {error}. Is it the right qtype?") from None
        return output

    def on_cpu(*arguments: object) -> _Output:
        return run(native.cpu_launch(), [a.contiguous() if isinstance(a, Tensor) else a for a in arguments])

    def on_cuda(*arguments: object) -> _Output:
        device, *others = {argument.device for argument in arguments if isinstance(argument, Tensor)}
        if others:
            raise LayoutError(f"A weight's tensors must be on one device, and these are on {device} and {others[0]}.")
        with torch.cuda.device(device):
            return run(native.cuda_launch(device), [aligned(a) if isinstance(a, Tensor) else a for a in arguments])

    _library.define(schema)
    _library.impl(name, on_cpu, "CPU")
    _library.impl(name, on_cuda, "CUDA")
    torch.library.register_fake(f"qrepack::{name}", allocate, lib=_library)
    operator: Callable[..., _Output] = getattr(torch.ops.qrepack, name).default

    def call(*arguments: object) -> _Output:
        """Call the kernel directly for ordinary CPU tensors. torch's dispatcher takes longer than a small kernel."""
        tensors = [argument for argument in arguments if isinstance(argument, Tensor)]
        is_plain = all(type(t) in (Tensor, nn.Parameter) and t.is_cpu and not t.is_neg() for t in tensors)
        return (on_cpu if is_plain and not is_watched() else operator)(*arguments)

    return call


def _stored(tensor: Tensor, packing: str) -> "lib.Stored":
    return (buffer(tensor), PACKINGS[packing].native)


def _scales(scale: Tensor, scale_packing: str, shift: Tensor | None, shift_packing: str) -> "lib.Scales":
    if scale.dtype not in native.FLOAT_TYPES or (shift is not None and shift.dtype not in (scale.dtype, torch.uint8)):
        raise ValueError("scales must be bfloat16, float16 or float32, and shifts the same or uint8")
    shifts = None if shift is None else _stored(shift, shift_packing)
    zero_points = shift is not None and shift.dtype == torch.uint8
    return (_stored(scale, scale_packing), shifts, native.FLOAT_TYPES[scale.dtype], zero_points)


def _allocate_codes(data: Tensor, source: str, target: str, n: int, k: int) -> Tensor:
    return memory.empty(*PACKINGS[target].storage(n, k), data.device)


def _fill_codes(launch: lib.Launch, output: Tensor, data: Tensor, source: str, target: str, n: int, k: int) -> None:
    lib.repack(_stored(data, source), _stored(output, target), (n, k), launch)


repack = _define(
    "repack(Tensor data, str source, str target, SymInt n, SymInt k) -> Tensor", _allocate_codes, _fill_codes
)


def _allocate_scales(
    scale: Tensor, scale_packing: str, shift: Tensor | None, shift_packing: str, target: str, n: int, groups: int
) -> list[Tensor]:
    packing = PACKINGS[target]
    count = 1 if shift is None or packing.interleaves_scales else 2
    return [memory.empty(packing.scale_shape(n, groups), scale.dtype, scale.device) for _ in range(count)]


def _fill_scales(
    launch: lib.Launch,
    output: list[Tensor],
    scale: Tensor,
    scale_packing: str,
    shift: Tensor | None,
    shift_packing: str,
    target: str,
    n: int,
    groups: int,
) -> None:
    source = _scales(scale, scale_packing, shift, shift_packing)
    target_shift = buffer(output[1] if len(output) == 2 else None)
    lib.convert_scales(source, _stored(output[0], target), target_shift, n, groups, launch)


# This converts scales and shifts to the target's order and form. It returns [scale, shift], or one tensor if the target
# interleaves the two or if no shift is passed.
convert_scales = _define(
    "convert_scales(Tensor scale, str scale_packing, Tensor? shift, str shift_packing, str target, SymInt n, "
    "SymInt groups) -> Tensor[]",
    _allocate_scales,
    _fill_scales,
)


def _allocate_floats(
    data: Tensor, packing: str, scale: Tensor, shift: Tensor | None, n: int, k: int, groups: int
) -> Tensor:
    return memory.empty((n, k), scale.dtype, data.device)


def _fill_floats(
    launch: lib.Launch,
    output: Tensor,
    data: Tensor,
    packing: str,
    scale: Tensor,
    shift: Tensor | None,
    n: int,
    k: int,
    groups: int,
) -> None:
    plain = PACKINGS[packing].plain.key
    scales = _scales(scale, plain, shift, plain)
    lib.dequantize(_stored(data, packing), scales, buffer(output), (n, k), groups, launch)


dequantize = _define(
    "dequantize(Tensor data, str packing, Tensor scale, Tensor? shift, SymInt n, SymInt k, SymInt groups) -> Tensor",
    _allocate_floats,
    _fill_floats,
)


def _allocate_quantized(values: Tensor, target: str) -> list[Tensor]:
    packing, (n, k) = PACKINGS[target], values.shape
    sides = [memory.empty((n, 1), values.dtype, values.device) for _ in range(1 + packing.codes.has_offsets)]
    return [memory.empty(*packing.storage(n, k), values.device), *sides]


def _fill_quantized(launch: lib.Launch, output: list[Tensor], values: Tensor, target: str) -> None:
    if values.dtype not in native.FLOAT_TYPES:
        raise ValueError("values must be bfloat16, float16 or float32")
    codes, scale, shift = _stored(output[0], target), buffer(output[1]), buffer(output[2] if output[2:] else None)
    lib.quantize(
        buffer(values), native.FLOAT_TYPES[values.dtype], codes, scale, shift, (len(values), values.shape[1]), launch
    )


# This quantizes a matrix that has one group in each row. It returns the plain [codes, scale, shift], without the shift
# for 8 bits.
quantize = _define("quantize(Tensor values, str target) -> Tensor[]", _allocate_quantized, _fill_quantized)


def _allocate_panel(
    data: Tensor, packing: str, scale: Tensor, shift: Tensor | None, sizes: list[int], widens: bool
) -> Tensor:
    _, k, _, _, count = sizes
    return memory.empty((count, k), torch.float32 if widens else scale.dtype, data.device)


def _fill_panel(
    launch: lib.Launch,
    output: Tensor,
    data: Tensor,
    packing: str,
    scale: Tensor,
    shift: Tensor | None,
    sizes: list[int],
    widens: bool,
) -> None:
    (n, k, groups, first, count), plain = sizes, PACKINGS[packing].plain.key
    scales = _scales(scale, plain, shift, plain)
    lib.dequantize_panel(_stored(data, packing), scales, buffer(output), (n, k), groups, (first, count), widens, launch)


# This dequantizes some rows on the CPU, to float32 if it `widens`. The sizes are n, k, the groups in a row, the first
# row and the number of rows.
dequantize_panel = _define(
    "dequantize_panel(Tensor data, str packing, Tensor scale, Tensor? shift, SymInt[] sizes, bool widens) -> Tensor",
    _allocate_panel,
    _fill_panel,
)


def _allocate_product(
    input: Tensor,
    data: Tensor,
    packing: str,
    scale: Tensor,
    shift: Tensor | None,
    bias: Tensor | None,
    n: int,
    groups: int,
) -> Tensor:
    return input.new_empty((*input.shape[:-1], n))


def _fill_product(launch: lib.Launch, output: Tensor, input: Tensor, data: Tensor, packing: str, *others: Any) -> None:
    (scale, shift, bias, n, groups), k = others, input.shape[-1]
    if input.dtype != scale.dtype or (bias is not None and bias.dtype != scale.dtype):
        raise ValueError("the input and the bias must have the dtype of the scales")
    codes, scales = _stored(data, packing), _scales(scale, packing, shift, packing)
    lib.matmul(buffer(input), input.numel() // k, codes, scales, buffer(bias), buffer(output), (n, k), groups, launch)


# This gives `input @ weight.T + bias` straight from the codes, summed in float32.
multiply_codes = _define(
    "multiply_codes(Tensor input, Tensor data, str packing, Tensor scale, Tensor? shift, Tensor? bias, SymInt n, "
    "SymInt groups) -> Tensor",
    _allocate_product,
    _fill_product,
)
