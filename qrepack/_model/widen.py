"""`widen`."""

from typing import Any

import torch
from torch import nn

from .._core.quantize import quantized
from .._core.weight import Weight
from .._errors import QRepackError
from .._tensor.cell import read
from .._tensor.offloaded import is_streamed
from .._tensor.tensor import build, inference
from .move import module_inside
from .qmodules import is_qmodule, quantization_of, replace_modules, set_weight_qtype, to_float_module
from .wrappers import adapted_part

_TARGETS = ("qint8", "float")


def widen(model: nn.Module, to: str) -> list[str]:
    """Give the quantized layers under a model's adapters more precision, `"qint8"` or `"float"`, ready for a merge.

    In a model without adapters, every quantized layer is widened. Returns the names of the layers that changed.
    """
    if to not in _TARGETS:
        raise QRepackError(f"widen cannot convert to {to!r}. Pass one of {list(_TARGETS)}.")
    modules: dict[str, Any] = dict(module_inside(model, "widen takes a torch.nn.Module").named_modules())
    adapted = {id(module._modules[part]) for module in modules.values() if (part := adapted_part(module))}
    chosen = {
        name: module
        for name, module in modules.items()
        if is_qmodule(module) and module.frozen and (not adapted or id(module) in adapted)
        if to == "float" or module.weight.qtype.bits < 8
    }
    for name, module in chosen.items():
        if module.weight.is_meta or is_streamed(module.weight):
            raise QRepackError(f"{name} is offloaded or has no values. Widen a loaded model before offloading it.")
        if to == "float" and quantization_of(module).activations:
            raise QRepackError(
                f"{name} quantizes its activations, which quanto does only with quantized weights. Use 'qint8'."
            )
    if to == "float" and "" in chosen:
        raise QRepackError("A layer cannot replace itself. Pass the module that holds it.")
    places: dict[int, list[Any]] = {}
    for module in chosen.values():
        places.setdefault(id(module.weight), []).append(module)
    replacements = {}
    with inference(False), torch.no_grad():
        for tied in places.values():
            values = read(tied[0].weight, Weight).dequantize()
            if to == "qint8":
                weight = quantized(values, to, None, activations=quantization_of(tied[0]).activations)
                values = build(weight.to(weight.device))
            parameter = nn.Parameter(values, tied[0].weight.requires_grad)
            for module in tied:
                module.weight = parameter
                if to == "qint8":
                    set_weight_qtype(module, to)
                else:
                    replacements[id(module)] = to_float_module(module)
    replace_modules(modules.values(), replacements)
    return list(chosen)
