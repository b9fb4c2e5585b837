from typing import ClassVar

class Layout:
    __members__: ClassVar[dict[str, Layout]]

class FloatType:
    bfloat16: ClassVar[FloatType]
    float16: ClassVar[FloatType]
    float32: ClassVar[FloatType]

class Buffer:
    def __init__(self, address: int, size: int, /) -> None: ...

class Format:
    def __init__(self, layout: Layout, bits: int, block_rows: int, pairs_halves: bool, /) -> None: ...

class Launch:
    def __init__(self, isa: str, threads: int, /) -> None: ...

class Stored:
    def __init__(self, buffer: Buffer, format: Format, /) -> None: ...

class Scales:
    def __init__(self, scale: Stored, shift: Stored | None, type: FloatType, zero_points: bool, /) -> None: ...

class Shape:
    def __init__(self, n: int, k: int, /) -> None: ...

def repack(source: Stored, target: Stored, shape: Shape, launch: Launch, /) -> None: ...
def convert_scales(
    source: Scales, target_scale: Stored, target_shift: Buffer, n: int, groups: int, launch: Launch, /
) -> None: ...
def dequantize(
    source: Stored, scales: Scales, target: Buffer, shape: Shape, groups: int, launch: Launch, /
) -> None: ...
def prefault(buffer: Buffer, threads: int, /) -> None: ...
def supported_isas() -> list[str]: ...
