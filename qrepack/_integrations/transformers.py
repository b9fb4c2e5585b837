"""transformers: how its models initialise and tie their weights, and the tensors that version 5 renames or fuses."""

import re
from collections.abc import Callable, Collection, Iterator, Mapping
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from .._core.torch_private import tree_leaves
from .._errors import CheckpointError
from .._libraries import derives_from, is_instance_of, library_version
from .._model.inventory import modules_in, slots_in
from .._model.names import Derivation, Rearrangement
from .._model.weightless import own_random_numbers
from .._model.wrappers import unwrapped

# The library draws random values for each tensor and module that lacks this mark.
HAS_VALUES = "_is_hf_initialized"


def skip_next_tying(model: nn.Module) -> None:
    """Have `tie_weights` do nothing once. A load has made the checkpoint's ties, and flan-T5 declares one too many."""
    vars(model)["tie_weights"] = partial(vars(model).pop, "tie_weights")


def is_model(module: nn.Module) -> bool:
    return is_instance_of(module, "transformers", "PreTrainedModel")


def is_model_class(cls: object) -> bool:
    """Tell whether a class builds a model of the library. Auto classes and quanto's wrappers do."""
    cls = getattr(cls, "auto_class", None) or cls
    return isinstance(cls, type) and any(
        derives_from(cls, "transformers", n) for n in ("PreTrainedModel", "_BaseAutoModelClass")
    )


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
    inner: Any = unwrapped(model)
    if not is_model(inner) or _is_version_5():
        return [step.rename_source_key for step in _conversions(inner, "WeightRenaming")]

    def by_class(key: str) -> tuple[str, object]:
        return inner._get_key_renaming_mapping([key], inner._checkpoint_conversion_mapping or None)[key], None

    return [by_class]


def saves_other_keys(model: nn.Module) -> bool:
    return bool(_conversions(model, "WeightTransform"))


def as_saved(model: nn.Module, state: dict[str, Tensor]) -> dict[str, Tensor]:
    """Give a float state dict the keys and shapes that the library would save."""
    from transformers.core_model_loading import revert_weight_conversion

    return dict(revert_weight_conversion(model, state))


def rearrangement(model: Any, keys: Collection[str], place_of: Callable[[str], str | None]) -> Rearrangement:
    """Find which keys version 5 renames, and from which it builds other tensors, such as a mixture's experts.

    `place_of` spells a key as the bare model has it, or gives None if the model has no such tensor.
    """
    renaming, converters = _conversions(model, "WeightRenaming"), _conversions(model, "WeightConverter")
    found = Rearrangement({}, [])
    if not (renaming or converters):
        return found
    from transformers import core_model_loading as loading

    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    jobs: dict[str, dict[str, str]] = {}  # The pattern of each input, by its key, for each first output.
    for key in sorted(keys, key=loading.dot_natural_key):
        target, pattern = loading.rename_source_key(key, renaming, converters)[:2]
        place = place_of(target) if target != key or pattern is not None else None
        if place is not None and pattern is None:
            found.renames[key] = place
        elif place is not None:
            jobs.setdefault(place, {})[key] = pattern

    def convert(target: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        job = deepcopy(by_pattern[next(iter(jobs[target].values()))])
        for key, tensor in tensors.items():
            job.add_tensor(target, key, jobs[target][key], tensor)
        try:
            results = job.convert(target, model=model, config=model.config)
        except (RuntimeError, ValueError) as error:
            raise CheckpointError(
                f"Cannot build {target} from its parts ({error}). Is the checkpoint whole?"
            ) from error
        results = results[0] if isinstance(results, tuple) else results  # Version 5.0 adds a second result.
        return {key: value[0] if isinstance(value, list) else value for key, value in results.items()}

    found.derivations.extend(Derivation(list(inputs), partial(convert, target)) for target, inputs in jobs.items())
    return found


def initialize(model: Any, keys: Collection[str] = ()) -> None:
    """Have the library give a new, weightless model's tensors of these keys their first values, as its loader would.

    Version 5 also computes the non-persistent buffers in that step, in float32 whatever the model's dtype is.
    """
    modules, paths = modules_in(model), set[str]()
    for slot in slots_in(modules):
        is_wanted = slot.key in keys or (not slot.is_persistent and _is_version_5())
        if is_wanted and slot.tensor.is_meta:
            values = torch.full(slot.tensor.shape, torch.nan if slot.tensor.is_floating_point() else 0, device="cpu")
            values = values.to(slot.tensor.dtype)
            slot.put(nn.Parameter(values, False) if isinstance(slot.tensor, nn.Parameter) else values)
        if is_wanted:  # Any module around a tensor may be the one that initialises it.
            paths.update(".".join(slot.key.split(".")[:depth]) for depth in range(slot.key.count(".") + 1))
        setattr(slot.table[slot.name], HAS_VALUES, not is_wanted)
    wanted = {modules[path] for path in paths}
    for module in modules.values():
        vars(module)[HAS_VALUES] = module not in wanted
    if wanted:
        with own_random_numbers():
            model.initialize_weights()


def is_never_saved(model: Any, key: str) -> bool:
    patterns = getattr(model, "_keys_to_ignore_on_load_missing", None) or ()
    return key in (getattr(model, "_keys_to_ignore_on_save", None) or ()) or any(re.search(p, key) for p in patterns)


def is_never_loaded(model: Any, key: str) -> bool:
    """Tell whether the library skips this key without a word. diffusers' models have the same attribute."""
    patterns = getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ()
    is_old_buffer = is_model(model) and key.endswith(("rotary_emb.inv_freq", ".position_ids"))
    return is_old_buffer or any(re.search(pattern, key) for pattern in patterns)


def code_files_named_in(config: object) -> list[str]:
    """List the Python files that a config's `auto_map` names, except those of other repositories."""
    auto_map = config.get("auto_map") if isinstance(config, dict) else None
    references = tree_leaves(auto_map)
    return [f"{name.partition('.')[0]}.py" for name in references if isinstance(name, str) and "--" not in name]


def with_relative_imports(file: Path) -> list[Path]:
    from transformers.dynamic_module_utils import get_relative_import_files

    try:
        return [file, *map(Path, get_relative_import_files(file))]
    except FileNotFoundError as error:
        raise CheckpointError(f"{file} imports {error.filename}, which does not exist.") from error
