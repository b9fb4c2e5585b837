"""Prepares stock quanto for the benchmark: it compiles quanto's kernels, and builds quanto's own tensors."""

import os
import shutil
from collections.abc import Collection
from subprocess import SubprocessError

import torch
from optimum.quanto import QTensor
from optimum.quanto.tensor.packed import PackedTensor
from optimum.quanto.tensor.weights.tinygemm import TinyGemmPackedTensor
from torch import nn

from .._errors import QRepackError
from .._tensor.attributes import build_stock, plain_through_quanto
from .._tensor.cell import cell_of
from .._tensor.tensor import stock_class

# quanto's load spends its time in these calls. Each has the name of its phase.
LOAD_PHASES = [(PackedTensor, "unpack", "unpacking"), (TinyGemmPackedTensor, "pack", "packing")]


def compile_unpacking(device: torch.device, qtypes: Collection[str] = ("qint4",)) -> None:
    """Has quanto compile the kernels that it needs for these qtypes. That is no part of a step's time."""
    if device.type == "cpu" and not {"qint2", "qint4"} & {*qtypes}:
        return
    if shutil.which("ninja") is None:  # It is installed with quanto, but not on the PATH of an inactive environment.
        import ninja

        os.environ["PATH"] = os.pathsep.join([ninja.BIN_DIR, os.environ.get("PATH", "")])
    try:
        for place in {torch.device("cpu"), device}:
            torch.ops.quanto.unpack(torch.zeros(1, 1, dtype=torch.uint8, device=place), 4)
    except (ImportError, OSError, RuntimeError, SubprocessError) as error:
        raise QRepackError(
            f"quanto has no rows, because it could not compile its kernels: {' '.join(str(error).split()):.200}\n"
            "To compare with it, install a C++ compiler, and nvcc for a GPU. qrepack itself needs none."
        ) from error


def make_stock(model: nn.Module) -> None:
    """Give a loaded model the tensors that quanto's own load would have built, which takes far longer."""
    for module in model.modules():
        if cell := cell_of(module._parameters.get("weight")):
            stock = build_stock(cell.weight, stock_class(cell.weight.packing))
            module.weight = nn.Parameter(stock, bool(module.weight.requires_grad))


def leave_and_enter_layouts(model: nn.Module) -> None:
    """Repack on the CPU as quanto does when a model goes to another device and back. A copy stands for each trip."""

    def away(tensor: QTensor) -> QTensor:
        is_packed = hasattr(tensor, "_data") and type(tensor._data) not in (torch.Tensor, PackedTensor)
        return plain_through_quanto(tensor) if is_packed else tensor.to("cpu", copy=True)

    model._apply(away)
    model._apply(lambda tensor: tensor.to("cpu", copy=True))
