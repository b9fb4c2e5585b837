"""Mends the `QuantoConfig` of transformers and diffusers, under `patch()`. Each function gets the original first."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from .._model.inventory import modules_in
from .._model.qmodules import is_qmodule, replace_modules, with_own_code


def keep_subclasses(
    original: Callable[..., object], quantizer: object, model: nn.Module, *args: object, **options: object
) -> object:
    before = modules_in(model)
    result = original(quantizer, model, *args, **options)
    after = modules_in(model)
    replaced = [(before[name], module) for name, module in after.items() if name in before and is_qmodule(module)]
    replace_modules(after.values(), {id(new): with_own_code(old, new) for old, new in replaced})
    return result


def quantize_every_part(
    original: Callable[..., dict[str, Tensor]], operation: object, input_dict: dict[str, Any], **options: Any
) -> dict[str, Any]:
    """Quantize each tensor that is a quantized layer's weight, and return the others for the library to load."""
    modules, others = modules_in(options["model"]) if len(input_dict) > 1 else {}, {}
    for key, value in input_dict.items():
        if modules and not is_qmodule(modules[key.rpartition(".")[0]]):
            others[key] = value
            continue
        # The library takes the first item of its value, which is a list only if nothing has converted it.
        named = options | ({"full_layer_name": key} if modules else {})
        others |= original(operation, {key: value if isinstance(value, list) else [value]}, **named)
    return others
