"""Chooses the layers to quantize, from quanto's `include` and `exclude` patterns."""

from collections.abc import Iterable, Mapping, Sequence
from difflib import get_close_matches
from fnmatch import fnmatch

from torch import nn

from .. import _libraries
from .._errors import QRepackError
from .._libraries.wrappers import bare_name
from .._weight.scheme import QTYPE_NAMES
from .inventory import modules_in
from .qmodules import has_quantizable_weight

Patterns = str | Sequence[str] | None


class PatternError(QRepackError, ValueError):
    """An `include` or `exclude` pattern does not do what it must have been meant to."""


def qtype_named(weights: object) -> str:
    """Return the full name of a qtype that the user gave by name or as quanto's object."""
    name = getattr(weights, "name", weights)
    if not isinstance(name, str) or name not in QTYPE_NAMES:
        raise QRepackError(f"weights is {weights!r:.80}. Pass one of {list(QTYPE_NAMES)}.")
    return str(QTYPE_NAMES[name])


def listed_patterns(patterns: Patterns) -> list[str]:
    listed = (
        [patterns] if isinstance(patterns, str) else list(patterns) if isinstance(patterns, Iterable) else [patterns]
    )
    if not all(isinstance(pattern, str) for pattern in listed):
        raise TypeError(f"include and exclude take a pattern such as '*.attn.*', or a list, not {patterns!r:.80}.")
    return list(map(str, listed))


def matching_modules(
    model: nn.Module, include: Patterns, exclude: Patterns, or_bare: bool = False
) -> dict[nn.Module, list[str]]:
    """Return the modules that the patterns choose, each with all its names.

    A module that is registered twice is chosen if one of its names is included and none is excluded. An adapter's
    layers must train, so only a pattern that does not also match the layer under the adapter includes them. With
    `or_bare`, a pattern may also match the name that a module would have without wrappers and adapters.
    """
    included = ["*"] if include is None else listed_patterns(include)
    excluded = [] if exclude is None else listed_patterns(exclude)
    modules, names_of = modules_in(model), dict[nn.Module, list[str]]()
    for name, module in modules.items():
        names_of.setdefault(module, []).append(name)
    bases = _libraries.peft.bases_of_adapters(modules)

    def matches(name: str, pattern: str) -> bool:
        return fnmatch(name, pattern) or (or_bare and fnmatch(bare_name(name, model), pattern))

    def is_included(name: str) -> bool:
        return any(matches(name, p) and not (name in bases and matches(bases[name], p)) for p in included)

    return {
        module: names
        for module, names in names_of.items()
        if any(map(is_included, names)) and not any(matches(name, pattern) for name in names for pattern in excluded)
    }


def idle_patterns(model: nn.Module, include: Patterns, exclude: Patterns) -> dict[tuple[str, str], list[str]]:
    """Find the patterns that match no layer, each with its option's name, and the names that it could have matched.

    To exclude a layer that stays float anyway, such as an embedding, is no mistake.
    """
    modules, idle = modules_in(model), {}
    for option, patterns, is_layer in (
        ("include", include, has_quantizable_weight),
        ("exclude", exclude, lambda module: bool(module._parameters)),
    ):
        layers = [] if patterns is None else [name for name, module in modules.items() if is_layer(module)]
        names = list(dict.fromkeys([*(bare_name(name, model) for name in layers), *layers]))
        for pattern in [] if patterns is None else listed_patterns(patterns):
            if not any(fnmatch(name, pattern) for name in names):
                idle[option, pattern] = names
    return idle


def refuse_idle_patterns(idle: Mapping[tuple[str, str], list[str]]) -> None:
    for (option, pattern), names in idle.items():
        core = pattern.strip("*.")
        nearest = [name for name in names if core in name][:3] or get_close_matches(core, names, cutoff=0)
        raise PatternError(
            f"{option} has the pattern {pattern!r}, which matches no layer. The nearest are {nearest}. It is a shell "
            "pattern, such as '*.attn.*', that must match a layer's whole name."
        )


def chosen_layers(model: nn.Module, include: Patterns, exclude: Patterns) -> dict[str, nn.Module]:
    """Return the matching layers whose weights quanto can quantize, each by its first name."""
    example = next((name for name, module in model.named_modules() if has_quantizable_weight(module)), None)
    if example is None:
        raise QRepackError(
            f"A {type(model).__name__} has no Linear or Conv2d layer that is not parametrized, and so nothing to "
            "quantize."
        )
    refuse_idle_patterns(idle_patterns(model, include, exclude))
    matching = matching_modules(model, include, exclude, or_bare=True)
    if chosen := {names[0]: module for module, names in matching.items() if has_quantizable_weight(module)}:
        return chosen
    raise PatternError(
        f"include={include!r} and exclude={exclude!r} leave no layer to quantize. They are shell patterns, such as "
        f"'*.attn.*', that must match a layer's whole name, such as {example!r}."
    )
