"""Asks transformers how a checkpoint's keys become the model's. It renames some, and fuses or splits others."""

import re
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from copy import deepcopy
from functools import partial, reduce
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn

from .._errors import CheckpointError
from .classes import shallow_copy
from .transformers import is_model, is_version_5
from .wrappers import unwrapped

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_Step = tuple[str, dict[str, Any]]  # This is the class of one step of a converter, and its options.


class Derivation(NamedTuple):
    """Builds some of a model's tensors from other tensors of a checkpoint, such as one from those of all experts."""

    target: str  # This is the first of the tensors that it builds.
    inputs: list[str]
    convert: Callable[[Mapping[str, Tensor]], dict[str, Tensor]]
    # If it does no more than stack matrices, this lists for each expert the inputs whose rows its matrix joins.
    rows_by_expert: list[list[str]] | None = None
    # Whether its inputs are stacks already, and `convert` also works on the same slice of each.
    works_on_slices: bool = False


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


def _weight_converters(model: nn.Module) -> list[Any]:
    """List the converters that a quantizer of the library extends to the tensors beside each `weight`."""
    converters = _conversions(model, "WeightConverter")
    return [c for c in converters if all(pattern.rstrip("$").endswith(".weight") for pattern in c.source_patterns)]


def split_weight(model: nn.Module) -> str | None:
    """Name a stored weight that the library splits into several while it loads, if there is one."""
    return next((c.source_patterns[0] for c in _weight_converters(model) if len(c.target_patterns) > 1), None)


def rearranged_weights(model: nn.Module, keys: Collection[str]) -> list[str]:
    """Find the stored weights that the library stacks, joins or reorders while it loads."""
    converters = _weight_converters(model)
    if not converters:
        return []
    from transformers.core_model_loading import rename_source_key

    renaming = _conversions(model, "WeightRenaming")
    return [key for key in keys if rename_source_key(key, renaming, converters)[1] is not None]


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

    def derivation(target: str, inputs: dict[str, str]) -> Derivation:
        converter = by_pattern[next(iter(inputs.values()))]
        steps = [(type(step).__name__, vars(step)) for step in converter.operations]
        has_one_result = len(converter.target_patterns) == 1
        works_on_slices = has_one_result and all(map(_keeps_experts_apart, steps))
        rows = [[key for key in inputs if inputs[key] == pattern] for pattern in converter.source_patterns]
        only_stacks = has_one_result and _only_stacks(steps) and len(set(map(len, rows))) == 1
        convert = partial(_convert, _Outline(model, target), converter, inputs, works_on_slices)
        by_expert = list(map(list, zip(*rows, strict=True))) if only_stacks else None
        return Derivation(target, list(inputs), convert, by_expert, works_on_slices)

    found.derivations.extend(derivation(target, inputs) for target, inputs in jobs.items())
    return found


class _Outline:
    """Stands for the model in a converter, which may ask for the shape of a stack that has been unfolded since."""

    def __init__(self, model: "PreTrainedModel", target: str) -> None:
        self._model, self.target = model, target
        self.shape = tuple(reduce(getattr, target.split("."), model).shape)

    def get_parameter(self, name: str) -> Tensor:
        return torch.empty(self.shape, device="meta") if name == self.target else self._model.get_parameter(name)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_model"), name)


def _convert(
    outline: _Outline, converter: Any, patterns: dict[str, str], works_on_slices: bool, tensors: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    job, target = deepcopy(converter), outline.target
    for key, tensor in tensors.items():
        job.add_tensor(target, key, patterns[key], tensor)
    if works_on_slices and len(outline.shape) == 3:
        outline = shallow_copy(outline)
        outline.shape = (len(next(iter(tensors.values()))), *outline.shape[1:])
    try:
        results = job.convert(target, model=outline, config=outline.config)
    except (RuntimeError, ValueError) as error:
        raise CheckpointError(f"Cannot build {target} from its parts ({error}). Is the checkpoint whole?") from error
    results = results[0] if isinstance(results, tuple) else results  # Version 5.0 adds a second result.
    return {key: value[0] if isinstance(value, list) else value for key, value in results.items()}


def _only_stacks(steps: list[_Step]) -> bool:
    """Tell whether a converter's steps stack the experts, and at most join the rows of each."""
    found = [(name, options.get("dim"), options.get("num_shards_attribute")) for name, options in steps]
    return found in ([("MergeModulelist", 0, None)], [("MergeModulelist", 0, None), ("Concatenate", 1, None)])


def _keeps_experts_apart(step: _Step) -> bool:
    name, options = step
    axes = [axis for option, axis in options.items() if option.startswith("dim")]
    return name in ("Transpose", "Interleave", "Concatenate", "Force16BytesAlignment") and set(axes) <= {1, 2}


def is_never_saved(model: "PreTrainedModel", key: str) -> bool:
    patterns = getattr(model, "_keys_to_ignore_on_load_missing", None) or ()
    if is_model(model) and key.endswith("masked_spec_embed"):  # Only training uses it, and speech models often lack it.
        return True
    return key in (getattr(model, "_keys_to_ignore_on_save", None) or ()) or any(re.search(p, key) for p in patterns)


def is_never_loaded(model: "PreTrainedModel", key: str) -> bool:
    """Tell whether the library skips this key without a word. diffusers' models have the same attribute."""
    patterns = getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ()
    is_old_buffer = is_model(model) and key.endswith(("rotary_emb.inv_freq", ".position_ids"))
    return is_old_buffer or _is_unsaved_buffer(model, key) or any(re.search(pattern, key) for pattern in patterns)


def _is_unsaved_buffer(model: "PreTrainedModel", key: str) -> bool:
    """Tell whether the model computes this buffer itself, as GPT-2 does the masks that its published file has."""
    path, _, name = key.rpartition(".")
    for root in (model, model.base_model) if is_model(model) else ():
        with suppress(AttributeError):
            return name in root.get_submodule(path)._non_persistent_buffers_set
    return False
