"""The FLUX-shaped preset of `qrepack bench`, in memory."""

import os

import torch
from torch import Tensor, nn

from qrepack._bench import presets
from qrepack._bench.stand_in import Layer, stand_in

# A rehearsal narrows the layers, since it runs a GPU's work on the CPU.
WIDTH = int(os.environ.get("QREPACK_BENCHMARK_WIDTH", 3072))


def skeleton(scale: float) -> nn.Module:
    """On the meta device. `scale` is the share of FLUX's 57 blocks."""
    return stand_in(*presets.flux(scale, WIDTH))


def one_layer(outputs: int = WIDTH, inputs: int = WIDTH) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, outputs, device="meta", dtype=torch.bfloat16))


def quantization_map(model: nn.Module, qtype: str = "qint4") -> dict[str, dict[str, str]]:
    entry = {"weights": qtype, "activations": "none"}
    return {name: entry for name, module in model.named_modules() if isinstance(module, nn.Linear)}


def random_checkpoint(model: nn.Module, qtype: str = "qint4") -> dict[str, Tensor]:
    checkpoint, quantized = {}, quantization_map(model)
    for key, parameter in model.named_parameters():
        owner, _, name = key.rpartition(".")
        if owner in quantized and name == "weight":
            checkpoint |= presets.random_layer(owner, Layer(tuple(parameter.shape), False, qtype))
        else:
            checkpoint[key] = torch.randn(parameter.shape, dtype=torch.bfloat16)
    return checkpoint
