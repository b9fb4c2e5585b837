"""transformers: how its models initialise and tie their weights, and the tensors that version 5 renames or fuses."""

import re
from collections.abc import Callable, Iterator, Mapping
from copy import deepcopy
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import nn

from .._errors import CheckpointError
from .._libraries import is_instance_of, library_version
from .._model.inventory import modules_in, slots_in
from .._model.source import Source
from .._model.wrappers import unwrapped
from .._tensor.stored import tensor_key
from .._tensor.tensor import Repackable

# The library draws random values for each tensor that lacks this mark, also after a load. It does not mark what a
# `QuantoConfig` froze, which goes unnoticed only because quanto loses the write.
HAS_VALUES = "_is_hf_initialized"


def adapt_initialization(_: ModuleType) -> None:
    setattr(Repackable, HAS_VALUES, True)


def skip_next_tying(model: nn.Module) -> None:
    """Have `tie_weights` do nothing once. A load has made the checkpoint's ties, and flan-T5 declares one too many."""
    vars(model)["tie_weights"] = partial(vars(model).pop, "tie_weights")


def is_model(module: nn.Module) -> bool:
    return is_instance_of(module, "transformers", "PreTrainedModel")


def _is_version_5() -> bool:
    return library_version("transformers") >= (5, 0)


def constructor_of(module: Any) -> Callable[[], nn.Module] | None:
    """Return a function that builds the module anew from its config, if it has one."""
    return (lambda: type(module)(deepcopy(module.config))) if is_model(module) else None


def float32_keys(model: Any, dtype: torch.dtype) -> list[str]:
    """List the tensors that the library's own loader keeps in float32 when it is asked for `dtype`."""
    names = [*(getattr(model, "_keep_in_fp32_modules_strict", None) or ())] if dtype.itemsize == 2 else []
    names += (model._keep_in_fp32_modules or ()) if dtype == torch.float16 else ()
    tensors = {slot.key: slot.tensor for slot in slots_in(modules_in(model))}
    # A model that was built in `dtype` has chosen float32 for whatever it holds in that.
    is_built_in_dtype = any(tensor.dtype == dtype for tensor in tensors.values())
    return [
        key
        for key, tensor in tensors.items()
        if (is_built_in_dtype and tensor.dtype == torch.float32)
        or any(re.search(name.replace("*", ".*"), key) for name in names)
    ]


def declared_ties(modules: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """List the keys that models declare tied, the leader first. accelerate's `init_empty_weights` unties them."""
    for path, model in modules.items():
        if "config" not in vars(model) or not is_model(model):
            continue
        prefix = path and f"{path}."
        if _is_version_5():
            yield from ((prefix + a, prefix + b) for b, a in model.get_expanded_tied_weights_keys().items())
        elif getattr(model.config, "tie_word_embeddings", False) and model.get_output_embeddings() is not None:
            names = {id(child): name for name, child in model.named_modules()}
            ends = [names.get(id(end)) for end in (model.get_input_embeddings(), model.get_output_embeddings())]
            yield f"{prefix}{ends[0]}.weight", f"{prefix}{ends[1]}.weight"


def possible_ties(modules: Mapping[str, nn.Module]) -> Iterator[tuple[str, str]]:
    """List the ties of the models' classes, also those that a config has turned off.

    quanto's wrapper does that after quantizing the head, yet saves the other tied tensors, such as a bias, only once.
    """
    for path, module in modules.items():
        if isinstance(ties := getattr(type(module), "_tied_weights_keys", None), dict):
            prefix = path and f"{path}."
            yield from ((prefix + leader, prefix + follower) for follower, leader in ties.items())


def _conversions(model: nn.Module, kind: str) -> list[Any]:
    """List the steps of one class by which version 5 turns a checkpoint's keys into the model's."""
    if not (is_model(model) and _is_version_5()):
        return []
    from transformers import conversion_mapping, core_model_loading

    steps = conversion_mapping.get_model_conversion_mapping(model)
    return [step for step in steps if isinstance(step, getattr(core_model_loading, kind))]


def base_prefix(model: nn.Module) -> str:
    """Return what a model with a head puts before the keys of its base model. Each loads the other's checkpoint."""
    name = getattr(inner, "base_model_prefix", "") if is_model(inner := unwrapped(model)) else ""
    return name and f"{name}."


def renamings(model: nn.Module) -> list[Callable[[str], tuple[str, object]]]:
    """List the functions that turn a saved key into the model's. Many models are still saved under their old names."""
    return [step.rename_source_key for step in _conversions(unwrapped(model), "WeightRenaming")]


def fuse_entries(model: nn.Module, source: Source) -> None:
    """Have the library build the tensors that it saves apart, such as a mixture's experts, if they are floats."""
    inner: Any = unwrapped(model)
    if not (is_model(inner) and _is_version_5()):
        return
    prefix = next(name and f"{name}." for name, module in model.named_modules() if module is inner)
    places = {key for key, _ in inner.named_parameters(prefix[:-1], remove_duplicate=False)}
    absent = places - set(map(tensor_key, source.origins))
    strays = [key for key in source.origins if key == tensor_key(key) and key not in places and "_scale" not in key]
    if not (absent and strays):
        return
    from transformers import core_model_loading as loading

    renaming, converters = _conversions(inner, "WeightRenaming"), _conversions(inner, "WeightConverter")
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    jobs = {}
    for key in sorted(strays, key=loading.dot_natural_key):
        target, pattern = loading.rename_source_key(key.removeprefix(prefix), renaming, converters)
        if pattern is not None and prefix + target in absent:
            if target not in jobs:
                jobs[target] = deepcopy(by_pattern[pattern])
            jobs[target].add_tensor(target, key, pattern, partial(source.take, key))
    for target, job in jobs.items():
        try:
            results = job.convert(target, model=inner, config=inner.config)
        except (RuntimeError, ValueError) as error:
            raise CheckpointError(f"Cannot fuse {target} from its parts ({error}). Is the checkpoint whole?") from error
        source.put({prefix + key: value[0] if isinstance(value, list) else value for key, value in results.items()})
