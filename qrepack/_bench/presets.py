"""Checkpoints with the layers of well-known models, and random codes."""

import math
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from .._checkpoint.file_names import QUANTO_MAP
from .._checkpoint.json_files import write_json
from .._checkpoint.weight_files import Header
from .._core.formats import PLAIN
from .._model.qmodules import QTYPE_NAMES, group_size_for
from .._tensor.stored import ACTIVATION_SCALES, WeightSpec
from .subject import Layer, Subject

Shapes = tuple[dict[str, Layer], dict[str, Header]]
_SHARD_BYTES = 2 * 10**9


def _blocks(name: str, count: int, scale: float, shapes: list[tuple[int, int]], norms: list[int], bias: bool) -> Shapes:
    """`shapes` are (inputs, outputs)."""
    blocks = [f"{name}.{number}" for number in range(max(1, round(count * scale)))]
    layers = {f"{block}.linear{n}": Layer(shape[::-1], bias) for block in blocks for n, shape in enumerate(shapes)}
    return layers, {
        f"{block}.norm{n}.weight": Header((size,), torch.bfloat16) for block in blocks for n, size in enumerate(norms)
    }


def _joined(*parts: Shapes) -> Shapes:
    return {k: v for layers, _ in parts for k, v in layers.items()}, {
        k: v for _, rest in parts for k, v in rest.items()
    }


def flux(scale: float) -> Shapes:
    """The FLUX.1 transformer: 11.9 B weights."""
    width = 3072
    square, up, down = (width, width), (width, 4 * width), (4 * width, width)
    stream = [(width, 6 * width), *[square] * 4, up, down]
    return _joined(
        _blocks("embedders", 1, 1, [(64, width), (4096, width), (256, width), square, (768, width), square], [], True),
        _blocks("double_blocks", 19, scale, 2 * stream, [128] * 4, True),
        _blocks(
            "single_blocks", 38, scale, [(width, 3 * width), *[square] * 3, up, (5 * width, width)], [128] * 2, True
        ),
        _blocks("head", 1, 1, [(width, 2 * width), (width, 64)], [], True),
    )


def _embedding(rows: int, scale: float) -> Shapes:
    return {}, {"embedding.weight": Header((max(1, round(rows * scale)), 4096), torch.bfloat16)}


def t5_xxl(scale: float) -> Shapes:
    """The encoder of T5 v1.1 XXL, as FLUX uses it: 4.8 B weights."""
    shapes = [*[(4096, 4096)] * 4, (4096, 10240), (4096, 10240), (10240, 4096)]
    return _joined(_embedding(32128, scale), _blocks("blocks", 24, scale, shapes, [4096] * 2, False))


def llama_8b(scale: float) -> Shapes:
    """Llama 3 8B, with its head quantized."""
    shapes = [(4096, 4096), (4096, 1024), (4096, 1024), (4096, 4096), (4096, 14336), (4096, 14336), (14336, 4096)]
    head = _blocks("head", 1, 1, [(4096, 256 * max(1, round(501 * scale)))], [4096], False)
    return _joined(_embedding(128256, scale), _blocks("layers", 32, scale, shapes, [4096] * 2, False), head)


PRESETS: dict[str, Callable[[float], Shapes]] = {"flux": flux, "t5-xxl": t5_xxl, "llama-8b": llama_8b}


def _random_codes(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    count = math.prod(shape)
    codes = torch.empty(-(-count // 8), dtype=torch.int64).random_(-(2**63), None).view(torch.uint8)[:count]
    return (codes.bitwise_and_(0xBF) if dtype.is_floating_point else codes).view(dtype).view(shape)  # No NaN.


def random_layer(name: str, layer: Layer) -> dict[str, Tensor]:
    format, (n, k) = PLAIN[layer.qtype], layer.shape
    columns = (format.bits < 8 and group_size_for(k)) or k
    rows = n * k // columns
    scale = (torch.rand(rows, 1) + 1) / 2 ** (format.bits + 3)
    shifts = [] if format.bits == 8 else [scale * 2**format.bits * (0.375 + torch.rand(rows, 1) / 4)]
    parts = [_random_codes(*format.storage(rows, columns)), *(side.to(layer.dtype) for side in (scale, *shifts))]
    tensors = dict(zip(WeightSpec(layer.qtype, None, None).keys(f"{name}.weight"), parts, strict=True))
    tensors |= {f"{name}.{end}": torch.ones((), dtype=layer.dtype) for end in ACTIVATION_SCALES}
    return tensors | ({f"{name}.bias": torch.randn(n, dtype=layer.dtype)} if layer.has_bias else {})


def random_tensors(layers: dict[str, Layer], others: dict[str, Header]) -> Iterator[dict[str, Tensor]]:
    yield from ({key: torch.randn(header.shape, dtype=header.dtype)} for key, header in others.items())
    yield from (random_layer(name, layer) for name, layer in layers.items())


def generate(preset: str, scale: float, qtype: str, folder: Path, shard_bytes: int = _SHARD_BYTES) -> Subject:
    layers, others = PRESETS[preset](scale)
    layers = {name: layer._replace(qtype=QTYPE_NAMES[qtype]) for name, layer in layers.items()}
    files: list[Path] = []
    weight_map: dict[str, str] = {}
    shard: dict[str, Tensor] = {}
    nbytes = 0

    def flush() -> None:
        files.append(folder / f"part{len(files)}.safetensors")
        save_file(shard, files[-1], {"format": "pt"})
        weight_map.update(dict.fromkeys(shard, files[-1].name))
        shard.clear()

    for tensors in random_tensors(layers, others):
        if nbytes >= shard_bytes * (len(files) + 1):
            flush()
        shard |= tensors
        nbytes += sum(tensor.nbytes for tensor in tensors.values())
    flush()
    write_json(index := folder / "model.safetensors.index.json", {"weight_map": weight_map})
    subject = Subject(f"{preset}-shaped, {qtype}, scale {scale:g}", index, files, nbytes, layers, others)
    write_json(folder / QUANTO_MAP, subject.quantization_map())
    return subject
