"""A stand-in for the FLUX.1 transformer: its layers and widths, with random codes and bf16 scales."""

import torch
from torch import Tensor, nn

WIDTH = 3072
GROUP_SIZE = 128
_DOUBLE_BLOCKS, _SINGLE_BLOCKS = 19, 38


def _linears(*shapes: tuple[int, int]) -> nn.ModuleList:
    return nn.ModuleList(nn.Linear(inputs, outputs) for inputs, outputs in shapes)


def _block(shapes: list[tuple[int, int]], head_norms: int) -> nn.Module:
    return nn.ModuleList([_linears(*shapes), *(nn.RMSNorm(128) for _ in range(head_norms))])


def skeleton(scale: float) -> nn.Module:
    """On the meta device. `scale` is the share of FLUX's 57 blocks; at 1 the model has 11.9 B weights."""
    square, up, down = (WIDTH, WIDTH), (WIDTH, 4 * WIDTH), (4 * WIDTH, WIDTH)
    stream = [(WIDTH, 6 * WIDTH), square, square, square, square, up, down]
    single = [(WIDTH, 3 * WIDTH), square, square, square, up, (5 * WIDTH, WIDTH)]
    with torch.device("meta"):
        parts = {
            "embedders": _linears((64, WIDTH), (4096, WIDTH), (256, WIDTH), square, (768, WIDTH), square),
            "double_blocks": nn.ModuleList(_block(2 * stream, 4) for _ in range(max(1, round(_DOUBLE_BLOCKS * scale)))),
            "single_blocks": nn.ModuleList(_block(single, 2) for _ in range(max(1, round(_SINGLE_BLOCKS * scale)))),
            "head": _linears((WIDTH, 2 * WIDTH), (WIDTH, 64)),
        }
        return nn.ModuleDict(parts).to(torch.bfloat16)


def one_layer(outputs: int = WIDTH, inputs: int = WIDTH) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, outputs, device="meta", dtype=torch.bfloat16))


def quantization_map(model: nn.Module, qtype: str = "qint4") -> dict[str, dict[str, str]]:
    entry = {"weights": qtype, "activations": "none"}
    return {name: entry for name, module in model.named_modules() if isinstance(module, nn.Linear)}


def _random_bytes(rows: int, columns: int) -> Tensor:
    return torch.empty(rows, columns // 8, dtype=torch.int64).random_(-(2**63), None).view(torch.uint8)


def _random_weight(n: int, k: int, qtype: str) -> dict[str, Tensor]:
    if qtype != "qint4":
        codes = _random_bytes(n, k).view(torch.int8 if qtype == "qint8" else torch.float8_e4m3fn)
        return {"_data": codes, "_scale": ((torch.rand(n, 1) + 1) / 1024).bfloat16()}
    columns = min(GROUP_SIZE, k)
    rows = n * k // columns
    scale = (torch.rand(rows, 1) + 1) / 128
    shift = scale * (6 + 4 * torch.rand(rows, 1))
    return {"_data._data": _random_bytes(rows // 2, columns), "_scale": scale.bfloat16(), "_shift": shift.bfloat16()}


def random_checkpoint(model: nn.Module, qtype: str = "qint4") -> dict[str, Tensor]:
    checkpoint, quantized = {}, quantization_map(model)
    for key, parameter in model.named_parameters():
        owner, _, name = key.rpartition(".")
        if owner in quantized and name == "weight":
            checkpoint |= {f"{key}.{part}": tensor for part, tensor in _random_weight(*parameter.shape, qtype).items()}
            checkpoint |= {f"{owner}.{end}_scale": torch.ones((), dtype=torch.bfloat16) for end in ("input", "output")}
        else:
            checkpoint[key] = torch.randn(parameter.shape, dtype=torch.bfloat16)
    return checkpoint
