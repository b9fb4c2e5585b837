"""Small models, and their checkpoints as stock quanto makes them."""

from typing import NamedTuple

import torch
from optimum import quanto
from torch import nn

import qrepack

QTYPES = ["qint2", "qint4", "qint8", "qfloat8_e4m3fn", "qfloat8_e4m3fnuz", "qfloat8_e5m2"]


def mlp(dtype=torch.bfloat16):
    layers = [nn.Linear(256, 384), nn.LayerNorm(384), nn.Linear(384, 96, bias=False), nn.Linear(96, 16)]
    return nn.Sequential(*layers).to(dtype)


def on_meta(build, *args):
    with torch.device("meta"):
        return build(*args)


class Checkpoint(NamedTuple):
    state: dict
    map: dict


def quantized_by_quanto(model, weights, **options):
    """The weights stay plain, and so keep their exact shifts."""
    quanto.quantize(model, weights=weights, **options)
    with qrepack.disable_optimizations():
        quanto.freeze(model)
    return model


def checkpoint_of(model, weights="qint4", *, freeze=True, **options):
    """Quantizes `model`. Its weights are made lopsided first, so that TinyGemm's mid cannot give their shifts back."""
    for module in model.modules():
        if isinstance(module, nn.Linear):
            module.weight.data = module.weight.data.abs() - 0.002
    quanto.quantize(model, weights=weights, **options)
    if freeze:
        with qrepack.disable_optimizations():
            quanto.freeze(model)
    return Checkpoint(model.state_dict(), quanto.quantization_map(model))


def loaded(checkpoint, build=mlp, device=None, requantize=None):
    model = on_meta(build)
    (requantize or qrepack.requantize)(model, checkpoint.state, checkpoint.map, device)
    return model


def layout_of(tensor):
    return qrepack.PackedWeight.from_quanto(tensor).layout


@torch.no_grad()
def output_of(model, inputs=None):
    if inputs is None:
        first = next(model.parameters())
        inputs = torch.linspace(-1, 1, 3 * first.shape[1]).view(3, -1).to(first.dtype).to(first.device)
    output = model(inputs)
    return output.dequantize() if isinstance(output, quanto.QTensor) else output
