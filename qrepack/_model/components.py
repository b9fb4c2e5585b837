"""Shares a pipeline's `weights`, patterns and dtypes out among its models."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

from torch import nn

from .. import _libraries
from .._errors import CheckpointError, warn
from .choice import checked_weights, group_size_without_groups, has_groups
from .selection import idle_patterns, listed_patterns, refuse_idle_patterns

_SETTINGS = ("weights", "group_size", "include", "exclude", "dtype", "torch_dtype")


def usual_weights(weights: object, components: Collection[str], skeleton_of: Callable[[str], nn.Module]) -> object:
    """Apply a qtype or patterns to the denoisers and the text encoders. The other models are small, and lose the most.

    A key that is a plain word names a component, whose own setting comes first.
    """
    if weights is None:
        return None
    given: Mapping[str, Any] = weights if isinstance(weights, Mapping) else {"*": weights}
    own = {key: value for key, value in given.items() if str(key).isidentifier()}
    shared = {key: value for key, value in given.items() if key not in own}
    if not shared:
        return own
    large = [name for name in components if name in _libraries.diffusers.DENOISERS or name.startswith("text_encoder")]
    if not large:
        raise CheckpointError(f"The pipeline has no denoiser or text encoder. Name some of {list(components)}.")
    takers = [name for name in large if isinstance(own.get(name, {}), Mapping)]
    patterns = [pattern for pattern in shared if pattern != "*"]
    idle = {name: idle_patterns(skeleton_of(name), None, None, patterns) if patterns else {} for name in takers}
    _refuse_idle_everywhere(list(idle.values()))
    for name in takers:
        qtypes = dict(own.get(name, {}))
        for pattern, qtype in shared.items():
            if ("weights", pattern) not in idle[name]:
                qtypes.setdefault(pattern, qtype)
        own[name] = qtypes
    return own


def _leaves_floats(weights: object) -> bool:
    qtypes = weights.values() if isinstance(weights, Mapping) else [weights]
    return all(qtype is None or qtype == "float" for qtype in qtypes)


def settings_by_component(
    arguments: Mapping[str, Any],
    components: Collection[str],
    models: Collection[str],
    skeleton_of: Callable[[str], nn.Module],
) -> dict[str, dict[str, Any]]:
    """Give each model its own `weights`, `group_size`, `include`, `exclude` and `dtype`."""
    settings = {option: arguments.get(option) for option in _SETTINGS}
    _check_settings(settings, components, models)
    own_settings = {name: settings_of(name, settings) for name in models}
    _share_out_patterns(settings, own_settings, skeleton_of)
    _share_out_group_size(settings["group_size"], own_settings)
    for own in own_settings.values():
        if own["weights"] is None:
            own |= {"include": None, "exclude": None}
    return own_settings


def _share_out_patterns(
    settings: dict[str, Any], own_settings: dict[str, dict[str, Any]], skeleton_of: Callable[[str], nn.Module]
) -> None:
    """Give each component only those of the shared patterns that match it. Every pattern must match some component."""
    shared = {o: None if isinstance(settings[o], Mapping) else settings[o] for o in ("include", "exclude")}
    if all(patterns is None for patterns in shared.values()):
        return
    quantized = {name: own for name, own in own_settings.items() if own["weights"] is not None}
    idle = {name: idle_patterns(skeleton_of(name), **shared) for name in quantized}
    _refuse_idle_everywhere(list(idle.values()))
    for name, own in quantized.items():
        for option in (option for option, patterns in shared.items() if patterns is not None):
            own[option] = [pattern for pattern in listed_patterns(own[option]) if (option, pattern) not in idle[name]]
        if own["include"] == []:
            warn(f"No pattern of include matches a layer of {name}, so it stays float.")
            own["weights"] = None


def _refuse_idle_everywhere(idle: list[dict[tuple[str, str], list[str]]]) -> None:
    everywhere = [pattern for pattern in next(iter(idle), {}) if all(pattern in found for found in idle)]
    refuse_idle_patterns({pattern: [name for found in idle for name in found[pattern]] for pattern in everywhere})


def _share_out_group_size(group_size: object, own_settings: dict[str, dict[str, Any]]) -> None:
    """Give one size for the whole pipeline only to the components that have groups."""
    if group_size is None or isinstance(group_size, Mapping):
        return
    for own in own_settings.values():
        if own["weights"] is None or not has_groups(checked_weights(own["weights"])):
            own["group_size"] = None
    if all(own["group_size"] is None for own in own_settings.values()):
        raise group_size_without_groups()


def settings_of(name: str, arguments: Mapping[str, Any]) -> dict[str, Any]:
    settings = {option: arguments.get(option) for option in _SETTINGS}
    own = {
        option: value.get(name, value.get("default")) if isinstance(value, Mapping) else value
        for option, value in settings.items()
    }
    if _leaves_floats(own["weights"]):
        own["weights"] = None
    return own


def _check_settings(settings: dict[str, Any], components: Collection[str], models: Collection[str]) -> None:
    if not isinstance(settings["weights"], Mapping | None):
        raise TypeError(
            f"A pipeline's weights is a dict by component, not {settings['weights']!r}. Name some of {list(models)}."
        )
    for option, setting in settings.items():
        known = {*components, "default"} if option.endswith("dtype") else set(models)
        if isinstance(setting, Mapping) and (strangers := [name for name in setting if name not in known]):
            raise CheckpointError(
                f"{option} names {strangers}, but the models that it can apply to are {list(models)}. "
                "Correct the name. To quantize a component that you pass to a load, call qrepack.quantize on it."
            )
        if option in ("group_size", "include", "exclude") and setting is not None:
            quantized = settings["weights"] or {}
            if not quantized or (isinstance(setting, Mapping) and not setting.keys() <= quantized.keys()):
                raise CheckpointError(f"{option} applies only to components that weights names. Name them there too.")
