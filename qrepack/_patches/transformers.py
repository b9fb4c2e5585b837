"""The methods of a library's model that would mistake a quantized weight. Each function is given the original first."""

from collections.abc import Callable
from typing import Any

import torch
from optimum.quanto import QTensor
from optimum.quanto.nn import QModuleMixin
from torch import nn

from .._adapters.restoring import refuse_if_offloaded
from .._libraries.transformers import is_version_5
from .._model.inventory import modules_in
from .._model.module_methods import freeze, give_methods
from .._model.qmodules import is_qmodule, quantization_of, replace_modules, to_qmodule
from .._tensor.cell import cell_of, is_offloaded, weight_of
from .overrides import is_patched


def keep_frozen(original: Callable[..., object], model: nn.Module, *args: object, **options: object) -> object:
    """Quantize again each frozen layer that the method has given float weights, or has replaced by a float layer."""
    frozen: dict[str, Any] = {
        name: (quantization_of(module), weight)
        for name, module in model.named_modules()
        if is_qmodule(module) and cell_of(weight := module._parameters.get("weight"))
    }
    result = original(model, *args, **options)
    modules: dict[str, Any] = modules_in(model) if frozen else {}
    for name, (quantization, old) in frozen.items():
        if (module := modules.get(name)) is None or cell_of(new := module._parameters.get("weight")):
            continue
        if new.shape == old.shape and (new.is_meta or is_offloaded(new) or is_offloaded(old)):
            module.weight = old  # Nothing can have changed the floats, and the offloaded weight must keep its place.
            continue
        qmodule: QModuleMixin = module if is_qmodule(module) else to_qmodule(module, name, quantization)
        freeze(qmodule)
        qmodule.weight.requires_grad_(old.requires_grad)
        give_methods([qmodule.to(new.device)])
        replace_modules(modules.values(), {id(module): qmodule})
    return result


def refuse_adapter_if_offloaded(
    original: Callable[..., object], model: nn.Module, *args: object, **options: object
) -> object:
    refuse_if_offloaded(model)
    return original(model, *args, **options)


def packed_footprint(original: Callable[..., int], model: nn.Module, *args: object, **options: object) -> int:
    weights = [parameter for parameter in model.parameters() if cell_of(parameter)]
    saved = sum(weight.numel() * weight.element_size() - weight_of(weight).nbytes for weight in weights)
    return original(model, *args, **options) - saved


def spare_quantized_weights(
    original: Callable[..., object], model: nn.Module, *args: object, **options: object
) -> object:
    """Show version 4 a weight on `meta` in place of each quantized one. Version 5 skips those by their mark."""
    kinds = QTensor if is_patched() else ()
    found = {} if is_version_5() else {module: module._parameters.get("weight") for module in model.modules()}
    weights = {module: weight for module, weight in found.items() if cell_of(weight) or isinstance(weight, kinds)}
    try:
        for module, weight in weights.items():
            assert weight is not None
            module._parameters["weight"] = nn.Parameter(torch.empty(weight.shape, dtype=weight.dtype, device="meta"))
        return original(model, *args, **options)
    finally:
        for module, weight in weights.items():
            module._parameters["weight"] = weight
