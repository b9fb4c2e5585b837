"""Checkpoints with the layers of well-known models, and random codes."""

import math
from collections.abc import Callable
from pathlib import Path
from shutil import disk_usage

import torch
from safetensors.torch import save_file
from torch import Tensor

from .._errors import QRepackError
from .._files.file_contents import Header
from .._files.file_names import QUANTO_MAP
from .._files.json_files import write_json
from .._formats.quanto_keys import ACTIVATION_SCALES, part_keys
from .._weight.packings import PLAIN
from .._weight.scheme import QTYPE_NAMES, group_size_for
from .stand_in import Layer
from .subject import Subject

Shapes = tuple[dict[str, Layer], dict[str, Header]]  # It has the quantized layers, and the other tensors.
# A stack is a number of blocks, the (inputs, outputs) of each Linear in a block, and the size of each norm.
_Stack = tuple[float, list[tuple[int, int]], list[int]]


def _shapes(has_bias: bool, vocabulary: float = 0, **stacks: _Stack) -> Shapes:
    """List a model's layers and other tensors. Each stack is a named run of equal blocks."""
    layers: dict[str, Layer] = {}
    others = {"embedding.weight": Header((math.ceil(vocabulary), 4096), torch.bfloat16)} if vocabulary else {}
    for name, (count, linears, norms) in stacks.items():
        for block in (f"{name}.{number}" for number in range(max(1, round(count)))):
            layers |= {f"{block}.linear{n}": Layer(shape[::-1], has_bias) for n, shape in enumerate(linears)}
            others |= {f"{block}.norm{n}.weight": Header((size,), torch.bfloat16) for n, size in enumerate(norms)}
    return layers, others


def flux(scale: float, width: int = 3072) -> Shapes:
    """Returns the shapes of FLUX.1's transformer (11.9 B weights), with a share of its blocks."""
    square, up, down = (width, width), (width, 4 * width), (4 * width, width)
    return _shapes(
        has_bias=True,
        embedders=(1, [(64, width), (4096, width), (256, width), square, (768, width), square], []),
        double_blocks=(19 * scale, 2 * [(width, 6 * width), *[square] * 4, up, down], [128] * 4),
        single_blocks=(38 * scale, [(width, 3 * width), *[square] * 3, up, (5 * width, width)], [128] * 2),
        head=(1, [(width, 2 * width), (width, 64)], []),
    )


def t5_xxl(scale: float) -> Shapes:
    """Returns the shapes of T5 v1.1 XXL's encoder (4.8 B weights), which FLUX uses."""
    linears = [*[(4096, 4096)] * 4, (4096, 10240), (4096, 10240), (10240, 4096)]
    return _shapes(has_bias=False, vocabulary=32128 * scale, blocks=(24 * scale, linears, [4096] * 2))


def llama_8b(scale: float) -> Shapes:
    """Returns the shapes of Llama 3 8B, with its head quantized."""
    linears = [(4096, 4096), (4096, 1024), (4096, 1024), (4096, 4096), (4096, 14336), (4096, 14336), (14336, 4096)]
    head = 1, [(4096, 256 * max(1, round(501 * scale)))], [4096]
    return _shapes(has_bias=False, vocabulary=128256 * scale, layers=(32 * scale, linears, [4096] * 2), head=head)


PRESETS: dict[str, Callable[[float], Shapes]] = {"flux": flux, "t5-xxl": t5_xxl, "llama-8b": llama_8b}


def _random_codes(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    count = math.prod(shape)
    codes = torch.empty(-(-count // 8), dtype=torch.int64).random_(-(2**63), None).view(torch.uint8)[:count]
    # Clearing one bit of a float8's exponent rules out NaN.
    return (codes.bitwise_and_(0xBF) if dtype.is_floating_point else codes).view(dtype).view(shape)


def random_layer(name: str, layer: Layer) -> dict[str, Tensor]:
    """Returns the tensors that a checkpoint holds for one quantized layer."""
    packing, (n, k) = PLAIN[layer.qtype], layer.shape
    columns = (packing.codes.has_groups and group_size_for(k)) or k
    rows = n * k // columns
    scale = (torch.rand(rows, 1) + 1) / 2 ** (packing.bits + 3)
    shifts = [scale * 2**packing.bits * (0.375 + torch.rand(rows, 1) / 4)] if packing.codes.has_offsets else []
    parts = [_random_codes(*packing.storage(rows, columns)), *(side.to(layer.dtype) for side in (scale, *shifts))]
    tensors = dict(zip(part_keys(f"{name}.weight", layer.qtype), parts, strict=True))
    tensors |= {f"{name}.{end}": torch.ones((), dtype=layer.dtype) for end in ACTIVATION_SCALES}
    return tensors | ({f"{name}.bias": torch.randn(n, dtype=layer.dtype)} if layer.has_bias else {})


def _float_layer(name: str, layer: Layer) -> dict[str, Tensor]:
    shapes = {"weight": layer.shape} | ({"bias": layer.shape[:1]} if layer.has_bias else {})
    return {f"{name}.{part}": torch.empty(shape).normal_(std=0.02).to(layer.dtype) for part, shape in shapes.items()}


def require_room(preset: str, scale: float, bits: int, folder: Path) -> None:
    """Raise if the folder's disk cannot hold the checkpoint. The size is scaled from that of the whole model."""
    layers, others = PRESETS[preset](1)
    codes = sum(math.prod(layer.shape) for layer in layers.values()) * bits / 8
    if (size := scale * (codes + sum(other.nbytes for other in others.values()))) > (free := disk_usage(folder).free):
        raise QRepackError(
            f"At scale {scale:g}, the {preset} checkpoint takes {size / 1e9:.3g} GB, and {folder} has "
            f"{free / 1e9:.3g} GB free. Lower --scale (1 is the whole model), or name a --work-dir with room."
        )


def generate(
    preset: str,
    scale: float,
    qtype: str,
    folder: Path,
    shard_bytes: int = 2 * 10**9,
    is_float: bool = False,
    shapes: Shapes | None = None,
) -> Subject:
    """Write a preset's checkpoint into a folder, holding one shard in memory at a time.

    With `is_float`, the files hold floats, and `qtype` is what the `quantize` step will turn them into.
    """
    layers, others = shapes or PRESETS[preset](scale)
    layers = {name: layer._replace(qtype=QTYPE_NAMES[qtype]) for name, layer in layers.items()}
    shard = {key: torch.randn(header.shape, dtype=header.dtype) for key, header in others.items()}
    files, weight_map, nbytes = list[Path](), dict[str, str](), 0
    for count, (name, layer) in enumerate(layers.items(), 1):
        shard |= _float_layer(name, layer) if is_float else random_layer(name, layer)
        if (size := sum(tensor.nbytes for tensor in shard.values())) >= shard_bytes or count == len(layers):
            files.append(folder / f"part{len(files)}.safetensors")
            save_file(shard, files[-1], {"format": "pt"})
            weight_map, nbytes, shard = weight_map | dict.fromkeys(shard, files[-1].name), nbytes + size, {}
    write_json(index := folder / "model.safetensors.index.json", {"metadata": {}, "weight_map": weight_map})
    subject = Subject(f"{preset}-shaped, {qtype}, scale {scale:g}", index, files, nbytes, layers, others)
    if not is_float:
        write_json(folder / QUANTO_MAP, subject.quantization_map())
    return subject
