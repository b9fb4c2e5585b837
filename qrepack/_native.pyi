from collections.abc import Callable
from typing import ClassVar, TypeAlias

has_cuda: bool

class Layout:
    __members__: ClassVar[dict[str, Layout]]

class CodeType:
    __members__: ClassVar[dict[str, CodeType]]

class FloatType:
    bfloat16: ClassVar[FloatType]
    float16: ClassVar[FloatType]
    float32: ClassVar[FloatType]

class Offsets:
    __members__: ClassVar[dict[str, Offsets]]

class Packing:
    def __init__(
        self, layout: Layout, bits: int, type: CodeType, block_rows: int, pairs_halves: bool, inner_k_tiles: int, /
    ) -> None: ...

class Launch:
    @staticmethod
    def cpu(isa: str, threads: int, /) -> Launch: ...
    @staticmethod
    def cuda(device: int, stream: int, /) -> Launch: ...

# These are the structs of csrc/api.h and csrc/cpu/loading.h, field by field.
Buffer: TypeAlias = tuple[int, int]  # An address and a number of bytes.
Shape: TypeAlias = tuple[int, int]
Stored: TypeAlias = tuple[Buffer, Packing]
FitSearch: TypeAlias = tuple[Buffer, Buffer, int, int, Offsets]
Scales: TypeAlias = tuple[Stored, Stored | None, FloatType, bool]
FilePlace: TypeAlias = tuple[int, int]
TensorRead: TypeAlias = tuple[FilePlace, Buffer]
WeightRead: TypeAlias = tuple[FilePlace, FilePlace | None, Stored, Buffer, Buffer, FloatType, Shape, int]

class PreparedMatmul:
    def __init__(self, codes: Stored, scales: Scales, shape: Shape, groups: int, /) -> None: ...
    def run(
        self, input: int, rows: int, codes: int, scale: int, shift: int, bias: int, target: int, launch: Launch, /
    ) -> None: ...

class ReadOutcome:
    failed_file: int
    error: int
    not_finite: list[int]

def repack(source: Stored, target: Stored, shape: Shape, launch: Launch, /) -> None: ...
def convert_scales(
    source: Scales, target_scale: Stored, target_shift: Buffer, n: int, groups: int, launch: Launch, /
) -> None: ...
def dequantize(
    source: Stored, scales: Scales, target: Buffer, shape: Shape, groups: int, launch: Launch, /
) -> None: ...
def dequantize_panel(
    source: Stored,
    scales: Scales,
    target: Buffer,
    shape: Shape,
    groups: int,
    panel: tuple[int, int],
    widens: bool,
    launch: Launch,
    /,
) -> None: ...
def quantize(
    source: Buffer, type: FloatType, target: Stored, scale: Buffer, shift: Buffer, shape: Shape, launch: Launch, /
) -> None: ...
def fit(
    source: Buffer, type: FloatType, shape: Shape, groups: int, search: FitSearch, target: Buffer, launch: Launch, /
) -> None: ...
def matmul(
    input: Buffer,
    rows: int,
    codes: Stored,
    scales: Scales,
    bias: Buffer,
    target: Buffer,
    shape: Shape,
    groups: int,
    launch: Launch,
    /,
) -> None: ...
def prefault(buffer: Buffer, threads: int, /) -> None: ...
def read_batch(
    tensors: list[TensorRead],
    weights: list[WeightRead],
    launch: Launch,
    watchers: dict[int, Callable[[memoryview], object]],
    /,
) -> ReadOutcome: ...
def read_cached(file: int, offset: int, buffer: Buffer, threads: int, /) -> bool: ...
def read_ahead(buffers: list[Buffer], /) -> None: ...
def why_cuda_unavailable(device: int, /) -> str: ...
def supported_isas() -> list[str]: ...
