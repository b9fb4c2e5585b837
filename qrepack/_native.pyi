from typing import ClassVar

has_cuda: bool

class Layout:
    __members__: ClassVar[dict[str, Layout]]

class CodeType:
    __members__: ClassVar[dict[str, CodeType]]

class FloatType:
    bfloat16: ClassVar[FloatType]
    float16: ClassVar[FloatType]
    float32: ClassVar[FloatType]

class Buffer:
    address: int
    size: int
    def __init__(self, address: int, size: int, /) -> None: ...

class Format:
    def __init__(
        self, layout: Layout, bits: int, type: CodeType, block_rows: int, pairs_halves: bool, inner_k_tiles: int, /
    ) -> None: ...

class Launch:
    @staticmethod
    def cpu(isa: str, threads: int, /) -> Launch: ...
    @staticmethod
    def cuda(device: int, stream: int, /) -> Launch: ...

class Stored:
    def __init__(self, buffer: Buffer, format: Format, /) -> None: ...

class Scales:
    def __init__(self, scale: Stored, shift: Stored | None, type: FloatType, zero_points: bool, /) -> None: ...

class Shape:
    def __init__(self, n: int, k: int, /) -> None: ...

class Allocation: ...

class Arena:
    def allocate(self, size: int, threads: int, /) -> Allocation | None: ...

def repack(source: Stored, target: Stored, shape: Shape, launch: Launch, /) -> None: ...
def convert_scales(
    source: Scales, target_scale: Stored, target_shift: Buffer, n: int, groups: int, launch: Launch, /
) -> None: ...
def dequantize(
    source: Stored, scales: Scales, target: Buffer, shape: Shape, groups: int, launch: Launch, /
) -> None: ...
def quantize(
    source: Buffer, type: FloatType, target: Stored, scale: Buffer, shift: Buffer, shape: Shape, launch: Launch, /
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
def is_backed(buffer: Buffer, /) -> bool: ...
def read_cached(file: int, offset: int, buffer: Buffer, threads: int, /) -> bool: ...
def read_ahead(buffers: list[Buffer], /) -> None: ...
def why_cuda_unavailable(device: int, /) -> str: ...
def supported_isas() -> list[str]: ...
