"""Keeps the layers that PEFT trains in floats. Each wrapper gets the original first."""

from collections.abc import Callable
from typing import Any

from torch import nn

from .._errors import warn
from .._libraries.peft import adapter_modules
from .._model.qmodules import is_qmodule, replace_modules, to_float_module
from .._model.widen import widen_layers
from .._tensor.cell import cell_of


def warn_of_quantized_adapters(model: nn.Module) -> None:
    kinds = [kind for kind, module in adapter_modules(model.modules()) if is_qmodule(module) and not module.frozen]
    if kinds:
        patterns = sorted({f"*{kind.partition('_')[0]}_*" if "_" in kind else f"*.{kind}.*" for kind in kinds})
        warn(
            f"{len(kinds)} layers of the model's adapters are being frozen, and will not train. Pass "
            f"exclude={patterns[0] if len(patterns) == 1 else patterns!r} to quanto's quantize."
        )


def train_copies_as_floats(original: Callable[..., None], wrapper: Any, *args: object, **options: object) -> None:
    original(wrapper, *args, **options)
    copies = wrapper.modules_to_save
    if any(cell_of(parameter) for parameter in copies.parameters()):
        widen_layers(copies, {name: m for name, m in copies.named_modules() if is_qmodule(m) and m.frozen}, "float")


def adapt_with_float_layers(original: Callable[..., None], layer: Any, *args: Any, **options: Any) -> None:
    original(layer, *args, **options)
    for adapter in (layer.lora_A, layer.lora_B):
        unset = [module for module in adapter.values() if is_qmodule(module) and module.weight_qtype is None]
        replace_modules([adapter], {id(module): to_float_module(module) for module in unset})
