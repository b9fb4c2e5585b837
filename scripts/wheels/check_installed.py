"""Checks an installed wheel: it has the fast kernels, and quantizes, saves, loads and runs without a compiler."""

import os
import sys
import tempfile
import warnings

import torch
from optimum import quanto
from torch import nn

import qrepack
from qrepack._cli.main import main
from qrepack._runtime import native


def build() -> nn.Module:
    return nn.Sequential(nn.Linear(1024, 4096), nn.GELU(), nn.Linear(4096, 256)).bfloat16().eval()


@torch.no_grad()
def check(qtype: str, tolerance: float) -> None:
    model, inputs = build(), torch.randn(4, 1024, dtype=torch.bfloat16)
    dense = model(inputs).float()
    with qrepack.patch():
        quanto.quantize(model, weights=qtype)
        quanto.freeze(model)
    with tempfile.TemporaryDirectory() as folder:
        qrepack.save(model, folder)
        qrepack.load(reloaded := build(), folder)
    outputs = reloaded(inputs)
    error = float((outputs - dense).norm() / dense.norm())
    assert torch.equal(outputs, model(inputs)), f"{qtype} changed on its way through a file"
    assert error < tolerance, f"{qtype} is {error:.1%} from the float model"
    with qrepack.offload(reloaded.requires_grad_(False), "cpu"):
        assert torch.equal(reloaded(inputs), outputs), f"{qtype} changed under offload"
    print(f"{qtype}: quantized, saved, loaded, run and offloaded, {error:.1%} from the float model")


if __name__ == "__main__":
    warnings.simplefilter("error", qrepack.QRepackWarning)
    os.environ["CXX"] = "no-such-compiler"
    torch.manual_seed(0)
    assert "site-packages" in qrepack.__file__, f"{qrepack.__file__} is not an installed wheel's"
    assert native.current_isa() != "portable", "the wheel has no vector kernels for this CPU"
    assert native.lib.has_cuda or sys.platform == "darwin", "the wheel has no CUDA kernels"
    for case in {"qint2": 0.6, "qint4": 0.15, "qint8": 0.02, "qfloat8": 0.06}.items():
        check(*case)
    sys.exit(main(["doctor"]))
