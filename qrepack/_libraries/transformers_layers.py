"""Recognizes the layers of transformers that multiply like a Linear without being one, and the routers of mixtures."""

from collections.abc import Callable, Collection, Mapping
from copy import deepcopy
from typing import Any

from torch import Tensor, nn

from .._runtime.weightless import own_random_numbers
from .classes import is_instance_of
from .transformers import is_version_5

_STACKS = ("gate_up_proj", "up_proj", "down_proj")
_IMPLEMENTATION, _SHARED_CONFIG = "qrepack", "_qrepack_shared_config"


def is_conv1d(module: nn.Module) -> bool:
    """Tell whether a module is GPT-2's Linear with a transposed weight. A subclass may have other uses for that."""
    return type(module).__name__ == "Conv1D" and is_instance_of(module, "transformers", "Conv1D")


def conv1d_class() -> type[nn.Module]:
    from transformers.pytorch_utils import Conv1D

    return Conv1D  # type: ignore[no-any-return]


def _takes_implementations(module: nn.Module) -> bool:
    """The decorator `use_experts_implementation` gives a module these attributes."""
    return vars(module).keys() >= {"config", "has_bias", "is_transposed"}


def stacks_of(module: nn.Module) -> list[str]:
    """Name the attributes in which a module has one matrix for each expert, if qrepack can run it from those."""
    if "down_proj" not in module._parameters and "down_proj" not in module._modules:
        return []
    if not (_takes_implementations(module) or is_instance_of(module, "transformers", "Llama4TextExperts")):
        return []
    return [name for name in _STACKS if len(getattr(getattr(module, name, None), "shape", ())) == 3]


def is_stored_by_expert(module: nn.Module) -> bool:
    """Tell whether quantized checkpoints have a gate, an up and a down projection for each of the module's experts.

    The library then swaps the module for a list of layers, and so has no rule for joining them.
    """
    return is_instance_of(module, "transformers", "Llama4TextExperts")


def has_transposed_stacks(module: nn.Module) -> bool:
    """Tell whether each expert's matrix has a row for each input, where a Linear has one for each output."""
    return bool(vars(module).get("is_transposed", True))  # Llama 4 does not say, and has them so.


def register_experts_function(function: Callable[..., Tensor]) -> None:
    from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

    ALL_EXPERTS_FUNCTIONS.register(_IMPLEMENTATION, function)


def use_experts_function(module: Any, function: Callable[..., Tensor]) -> bool:
    """Have the module's `forward` call the function, and tell whether it has such a choice.

    The module gets a config of its own for that, because the model's config chooses for its float experts too.
    """
    if _takes_implementations(module) and _SHARED_CONFIG not in vars(module):
        register_experts_function(function)
        vars(module)[_SHARED_CONFIG], module.config = module.config, deepcopy(module.config)
        module.config._experts_implementation = _IMPLEMENTATION
    return _takes_implementations(module)


def use_own_experts_function(module: nn.Module) -> None:
    """Give the choice of the function back to the model's config."""
    if _SHARED_CONFIG in vars(module):
        vars(module)["config"] = vars(module).pop(_SHARED_CONFIG)


def routers_in(modules: Mapping[str, nn.Module]) -> set[nn.Module]:
    """Find the modules that choose each token's experts, with the layers inside them."""
    routers: set[nn.Module] = set()
    for module in modules.values():
        for name in ("gate", "router"):
            if name in module._modules and (child := module._modules[name]) is not None:
                is_router = "experts" in module._modules or type(child).__name__.endswith(("Router", "TopKGating"))
                routers.update(child.modules() if is_router else ())
    return routers


def splits_experts_when_compressed(model: nn.Module) -> bool:
    """Tell whether the library gives a model a module for each expert before it loads compressed-tensors."""
    return any(is_instance_of(module, "transformers", "Llama4TextExperts") for module in model.modules())


def head_name(model: Any) -> str | None:
    head = model.get_output_embeddings()
    return next((name for name, module in model.named_modules() if module is head), None)


def towers_in(model: Any) -> list[str]:
    """Name the modules beside a multimodal model's language model, such as its vision tower and the projector."""
    is_multimodal = model.config.get_text_config() is not model.config
    if not is_multimodal or not model.can_generate() or model.config.is_encoder_decoder:
        return []
    names = {module: name for name, module in model.named_modules()}
    towers = []
    parent = model
    for step in filter(None, names.get(model.get_decoder(), "").split(".")):
        towers += [names[child] for name, child in parent.named_children() if name != step]
        parent = parent.get_submodule(step)
    return [name for name in towers if name != head_name(model)]


def layers_that_init_reads(model: Any, layers: Collection[str]) -> set[str]:
    """Find the layers whose `weight` a model on `meta` must have when the library initializes it, as each load does."""
    # Version 4 asks every Linear for its weight here, so it says nothing of the model, nor of the export's reader.
    if not layers or not is_version_5() or not hasattr(model, "initialize_weights"):
        return set()
    trial = deepcopy(model)
    hidden = {}
    for name, module in trial.named_modules():
        vars(module).pop("_is_hf_initialized", None)
        if name in layers and "weight" in module._parameters:
            hidden[module] = (name, module._parameters.pop("weight"))
    needed: set[str] = set()
    while True:
        try:
            with own_random_numbers():
                trial.initialize_weights()  # It skips the modules that an earlier try has finished.
            return needed
        except AttributeError as error:
            if not isinstance(error.obj, nn.Module) or error.obj not in hidden:
                raise
            name, weight = hidden.pop(error.obj)
            error.obj._parameters["weight"] = weight
            needed.add(name)
