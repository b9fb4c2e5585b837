"""Modules that only wrap another, and so add a part to the names of everything inside."""

from functools import cache

from torch import nn

# What wrappers call the module inside. PEFT's layers have adapters beside it.
WHOLE_WRAPPER_PARTS = ("module", "_orig_mod")
ADAPTED_PARTS = ("base_layer", "original_module")


@cache
def _derives_from(cls: type, library: str, class_name: str) -> bool:
    return any(base.__name__ == class_name and base.__module__.startswith(library) for base in cls.__mro__)


def is_instance_of(value: object, library: str, class_name: str) -> bool:
    """`isinstance` that does not import the library."""
    cls: type = type(value)
    return _derives_from(cls, library, class_name)


def wrapped_part(module: nn.Module) -> str | None:
    """The name of the module inside, if this one is nothing but a wrapper."""
    if "_orig_mod" in module._modules:
        return "_orig_mod"
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return "module"
    if is_instance_of(module, "peft", "PeftModel"):
        return "base_model"
    return "model" if is_instance_of(module, "peft", "BaseTuner") else None


def adapted_part(module: nn.Module) -> str | None:
    """The name of the original layer, if this one adds adapters to it."""
    if not hasattr(type(module), "adapter_layer_names"):
        return None
    return next((part for part in ADAPTED_PARTS if part in module._modules), None)


def unwrapped(module: nn.Module) -> nn.Module:
    while part := wrapped_part(module):
        module = module.get_submodule(part)
    return module


def bare_name(model: nn.Module, name: str) -> str:
    """One of the model's keys or module names, as it would be without the wrappers."""
    kept = []
    module: nn.Module | None = model
    for part in name.split("."):
        if module is None or part not in (wrapped_part(module), adapted_part(module)):
            kept.append(part)
        module = None if module is None else module._modules.get(part)
    return ".".join(kept)
