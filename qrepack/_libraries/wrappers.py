"""Modules that only wrap another, and so add a part to the names of everything inside."""

from collections.abc import Collection, Iterator

from torch import nn

from . import diffusers, peft

_DATA_PARALLEL, _COMPILED = "module", "_orig_mod"


def module_inside(subject: object, expectation: str) -> nn.Module:
    """Return a module as it is, or the one inside quanto's `QuantizedModelForCausalLM` and its like."""
    module = subject if isinstance(subject, nn.Module) else getattr(subject, "_wrapped", None)
    if not isinstance(module, nn.Module):
        raise TypeError(f"{expectation}, not a {type(subject).__name__}.")
    return module


def wrapped_part(module: nn.Module) -> str | None:
    """Name the module inside, if this one is nothing but a wrapper."""
    if _COMPILED in module._modules:
        return _COMPILED
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return _DATA_PARALLEL
    return peft.wrapped_part(module)


def is_wrappers_part(part: str) -> bool:
    """Tell whether some wrapper or adapter calls the module inside by this name."""
    return part in (_DATA_PARALLEL, _COMPILED, *peft.ADAPTED_PARTS)


def unwrapped(module: nn.Module) -> nn.Module:
    while part := wrapped_part(module):
        module = module.get_submodule(part)
    return module


def leading_wrappers(names: Collection[str]) -> Iterator[str]:
    """List ever longer prefixes that all the names share and that may be wrappers', from the empty one on."""
    prefix: str | None = ""
    while prefix is not None:
        yield prefix
        longer = (f"{prefix}{part}." for part in (_DATA_PARALLEL, _COMPILED, peft.MODEL_PATH))
        prefix = next((start for start in longer if all(name.startswith(start) for name in names)), None)


def bare_name(name: str, model: nn.Module | None = None) -> str:
    """Strip the wrappers from a key or a module's name. Without the model to ask, this is a guess."""
    if model is None:
        *_, prefix = leading_wrappers([name])
        return name.removeprefix(prefix).replace(f".{_COMPILED}.", ".")
    kept = []
    module: nn.Module | None = model
    for part in name.split("."):
        if module is None or part not in (wrapped_part(module), peft.adapted_part(module)):
            kept.append(part)
        module = None if module is None else module._modules.get(part)
    return ".".join(kept)


def models_inside(subject: object, expectation: str) -> dict[str, nn.Module]:
    """Return a pipeline's models by their names, or the one module of anything else, under the name ""."""
    models: dict[str, nn.Module] | None = diffusers.models_in(subject)
    return {"": module_inside(subject, expectation)} if models is None else models
