"""A step of a FLUX-shaped model under `offload`, beside its two floors: the work alone, and the uploads alone."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor, nn

import qrepack
from qrepack._bench.rows import Row, time_beside
from qrepack._bench.timing import medians, seconds_of
from qrepack._offload.budgets import smallest_budget

from . import Options, flux

DEVICES = ("cpu", "cuda")
_SHARE_OF_THE_MODEL = 0.5


class _Runner(nn.Module):
    """Runs each layer on an input of its width."""

    def __init__(self, layers: nn.Module) -> None:
        super().__init__()
        self.layers = layers
        self.linears = [module for module in layers.modules() if isinstance(module, nn.Linear)]

    @torch.no_grad()
    def forward(self, inputs: dict[int, Tensor]) -> None:
        for linear in self.linears:
            linear(inputs[linear.in_features])


def run(options: Options) -> Iterator[Row]:
    device, scale, repeats = options
    checkpoint = flux.random_checkpoint(flux.skeleton(scale))
    models = {}
    for name, place in (("resident", device), ("offloaded", "cpu")):
        layers = flux.skeleton(scale).requires_grad_(False)
        size = qrepack.requantize(layers, checkpoint, flux.quantization_map(layers), place).bytes
        models[name] = _Runner(layers)
    budget = max(int(size * _SHARE_OF_THE_MODEL), smallest_budget(models["offloaded"], device))
    with qrepack.offload(models["offloaded"], device, max_memory=budget) as handle:
        streamed = size - handle.bytes_moved  # So far, only what stays resident has moved.
        for tokens in (16, 1024) if device.type == "cuda" else (16,):
            widths = {linear.in_features for linear in models["resident"].linears}
            inputs = {width: torch.randn(tokens, width, dtype=torch.bfloat16, device=device) for width in widths}
            steps = {name: partial(seconds_of, partial(model, inputs), device) for name, model in models.items()}
            medians(steps, 1)  # The first run shows the order.
            host = torch.empty(streamed, dtype=torch.uint8, pin_memory=device.type == "cuda")
            steps["copy"] = partial(seconds_of, partial(torch.empty_like(host, device=device).copy_, host), device)
            times = medians(steps, repeats)
            floor = max(("resident", "copy"), key=times.get)
            yield time_beside(f"offloaded step, {tokens} tokens", times["offloaded"], floor, times[floor])
