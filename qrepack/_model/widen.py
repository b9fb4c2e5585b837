"""`widen`."""

from typing import Any, Literal

import torch
from optimum.quanto.nn import QModuleMixin
from torch import nn

from .. import _libraries
from .._errors import QRepackError
from .._libraries.wrappers import module_inside
from .._matmul.layout_choice import placed
from .._runtime.torch_private import inference
from .._tensor.cell import is_offloaded, weight_of
from .._tensor.tensor import tensor_for
from .._weight.quantizing import quantized
from .._weight.scheme import CODE_TYPES
from .inventory import slots_in, tied_groups
from .qmodules import is_qmodule, quantization_of, replace_modules, set_weight_qtype, to_float_module
from .unfolding import fold_stacks

_TARGETS = ("qint8", "float")


def widen(model: nn.Module, to: Literal["qint8", "float"]) -> list[str]:
    """Give the quantized layers under a model's adapters more precision, ready for a merge, and return their names.

    Args:
        model: It is changed in place. If it has no adapters, every quantized layer is widened.
        to: "qint8" widens the layers of fewer bits, and "float" makes all of them torch's own again.
    """
    if to not in _TARGETS:
        raise QRepackError(f"widen cannot convert to {to!r}. Pass one of {list(_TARGETS)}.")
    model = module_inside(model, "widen takes a torch.nn.Module")
    _libraries.fsdp.refuse_sharded(model, "Widen")
    modules: dict[str, Any] = dict(model.named_modules())
    adapted = {
        id(module._modules[part]) for module in modules.values() if (part := _libraries.peft.adapted_part(module))
    }
    chosen = {
        name: module
        for name, module in modules.items()
        if is_qmodule(module) and module.frozen and (not adapted or id(module) in adapted)
        if to == "float" or CODE_TYPES[module.weight.qtype.name].is_packed
    }
    for name, module in chosen.items():
        if module.weight.is_meta or is_offloaded(module.weight):
            raise QRepackError(f"{name} is offloaded or has no values. Widen a loaded model before offloading it.")
        if to == "float" and quantization_of(module).activations:
            raise QRepackError(
                f"{name} quantizes its activations, which quanto does only with quantized weights. Use 'qint8'."
            )
        if to == "float" and _libraries.mmgp.scales_its_output(module):
            raise QRepackError(f"{name} would lose its scale, which mmgp's class applies. Load the model with qrepack.")
    if to == "float" and "" in chosen:
        raise QRepackError("A layer cannot replace itself. Pass the module that holds it.")
    widen_layers(model, chosen, to)
    return list(chosen)


def widen_layers(model: nn.Module, chosen: dict[str, QModuleMixin], to: str) -> None:
    replacements = {}
    with inference(False), torch.no_grad():
        for group in tied_groups(slot for slot in slots_in(chosen) if slot.name == "weight"):
            tied: list[QModuleMixin] = [slot.module for slot in group]
            values = weight_of(tied[0].weight).dequantize()
            if to == "qint8":
                weight = quantized(values, to, None, activations=quantization_of(tied[0]).activations)
                values = tensor_for(placed(weight, weight.device))
            parameter = nn.Parameter(values, tied[0].weight.requires_grad)
            for module in tied:
                module.weight = parameter
                if to == "qint8":
                    set_weight_qtype(module, to)
                else:
                    replacements[id(module)] = to_float_module(module)
        replace_modules(list(model.modules()), replacements)
        for module in list(model.modules()):
            fold_stacks(module)
