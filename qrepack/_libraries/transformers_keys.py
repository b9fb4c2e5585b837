"""Asks transformers how a checkpoint's keys become the model's. It renames some, and fuses or splits others."""

import re
from collections.abc import Callable, Collection, Mapping
from copy import deepcopy
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import Tensor, nn

from .._errors import CheckpointError
from .transformers import is_model, is_version_5
from .wrappers import unwrapped

if TYPE_CHECKING:
    from transformers import PreTrainedModel


class Derivation(NamedTuple):
    """Builds some of a model's tensors from other tensors of a checkpoint, such as one from those of all experts."""

    inputs: list[str]
    convert: Callable[[Mapping[str, Tensor]], dict[str, Tensor]]


class Rearrangement(NamedTuple):
    """What a model's library does to a checkpoint's tensors, under the names that the model has without wrappers."""

    renames: dict[str, str]
    derivations: list[Derivation]


def _conversions(model: nn.Module, kind: str) -> list[Any]:
    """List the steps of one class by which version 5 turns a checkpoint's keys into the model's."""
    if not (is_model(model) and is_version_5()):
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
    if not is_model(inner) or is_version_5():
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


def rearrangement(
    model: "PreTrainedModel", keys: Collection[str], place_of: Callable[[str], str | None]
) -> Rearrangement:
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


def is_never_saved(model: "PreTrainedModel", key: str) -> bool:
    patterns = getattr(model, "_keys_to_ignore_on_load_missing", None) or ()
    return key in (getattr(model, "_keys_to_ignore_on_save", None) or ()) or any(re.search(p, key) for p in patterns)


def is_never_loaded(model: "PreTrainedModel", key: str) -> bool:
    """Tell whether the library skips this key without a word. diffusers' models have the same attribute."""
    patterns = getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ()
    is_old_buffer = is_model(model) and key.endswith(("rotary_emb.inv_freq", ".position_ids"))
    return is_old_buffer or any(re.search(pattern, key) for pattern in patterns)
