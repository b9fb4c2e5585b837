"""Scenarios for the harness in `qrepack._bench`. `python -m benchmarks` finds and runs them.

A scenario is a module here with `run(options)`, which yields rows. It runs on the CPU, or on its `DEVICES`.
"""

from importlib import import_module
from typing import NamedTuple

import torch


class Options(NamedTuple):
    device: torch.device
    scale: float  # The share of FLUX's blocks.
    repeats: int  # For each slow step.


def print_rows(scenario: str, options: Options) -> bool:
    """Runs a scenario, and prints each row as it arrives. Returns whether it is meant for the device."""
    module = import_module(f"{__name__}.{scenario}")
    if is_meant := options.device.type in getattr(module, "DEVICES", ["cpu"]):
        for row in module.run(options):
            print(row, flush=True)
    return is_meant
