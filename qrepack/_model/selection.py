"""Chooses the layers to quantize, from the `include` and `exclude` patterns, and says why the others stay float."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from difflib import get_close_matches
from fnmatch import fnmatch
from heapq import nlargest
from operator import itemgetter
from typing import NamedTuple

from torch import nn

from .. import _libraries
from .._errors import QRepackError
from .._libraries.classes import refuse_old_library
from .._libraries.transformers_layers import is_conv1d, routers_in, stacks_of
from .._libraries.wrappers import bare_name, unwrapped
from .._tensor.cell import cell_of
from .._weight.scheme import QTYPE_NAMES
from .inventory import modules_in, slots_in, tied_groups
from .qmodules import has_quantizable_weight, is_qmodule
from .subclasses import ON_REQUEST
from .unfolding import TransposedLinear, stacks_in

Patterns = str | Sequence[str] | None
_LISTED_FLOATS = 5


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


def _is_plain_name(pattern: str) -> bool:
    return not any(wildcard in pattern for wildcard in "*?[")


class _PatternSet:
    """Shell patterns, among which plain names are looked up, since a list may name each of thousands of layers."""

    def __init__(self, patterns: Sequence[str]) -> None:
        self._names = set(filter(_is_plain_name, patterns))
        self._wildcards = [pattern for pattern in patterns if pattern not in self._names]

    def matching(self, names: Collection[str]) -> set[str]:
        """Return the patterns that match one of the names."""
        found = self._names.intersection(names)
        found.update(pattern for pattern in self._wildcards for name in names if fnmatch(name, pattern))
        return found


def _matcher(model: nn.Module, include: Patterns, exclude: Patterns, or_bare: bool) -> Callable[[Sequence[str]], bool]:
    """Return a function that tells from all the names of a module whether the patterns choose it.

    A module that is registered twice is chosen if one of its names is included and none is excluded. An adapter's
    layers must train, so only a pattern that does not also match the layer under the adapter includes them. With
    `or_bare`, a pattern may also match the name that a module would have without wrappers and adapters.
    """
    included = _PatternSet(["*"] if include is None else listed_patterns(include))
    excluded = _PatternSet([] if exclude is None else listed_patterns(exclude))
    bases = _libraries.peft.bases_of_adapters(modules_in(model))

    def spellings(name: str) -> set[str]:
        return {name, bare_name(name, model)} if or_bare else {name}

    def is_included(name: str) -> bool:
        patterns = included.matching(spellings(name))
        if name in bases:
            patterns -= included.matching(spellings(bases[name]))
        return bool(patterns)

    def is_excluded(name: str) -> bool:
        return bool(excluded.matching(spellings(name)))

    return lambda names: any(map(is_included, names)) and not any(map(is_excluded, names))


def _names_by_module(modules: Mapping[str, nn.Module]) -> dict[nn.Module, list[str]]:
    names: dict[nn.Module, list[str]] = {}
    for name, module in modules.items():
        names.setdefault(module, []).append(name)
    return names


def matching_modules(model: nn.Module, include: Patterns, exclude: Patterns) -> dict[nn.Module, list[str]]:
    """Return the modules that the patterns choose by quanto's rule, each with all its names."""
    is_chosen = _matcher(model, include, exclude, or_bare=False)
    return {module: names for module, names in _names_by_module(modules_in(model)).items() if is_chosen(names)}


class _Layer(NamedTuple):
    """Something that can be quantized. For a float stack of experts, `module` is the module that holds the stack."""

    module: nn.Module
    names: list[str]  # Patterns may match any of these. The first is its own.
    is_default: bool


def _layers_in(modules: Mapping[str, nn.Module]) -> Iterator[_Layer]:
    routers, stacks = routers_in(modules), dict[nn.Module, list[str]]()
    # An adapter on a stack computes with the whole tensor.
    adapted = {module._modules[part] for module in modules.values() if (part := _libraries.peft.adapted_part(module))}
    for module, names in _names_by_module(modules).items():
        for stack in stacks_of(module):
            stack_names = [*(f"{name}.{stack}".lstrip(".") for name in names), *names]
            if stack in module._modules:
                stacks |= dict.fromkeys(getattr(module, stack), stack_names)
            elif module not in adapted:
                yield _Layer(module, stack_names, True)
        if has_quantizable_weight(module) or is_conv1d(module):
            yield _Layer(module, names + stacks.get(module, []), module not in routers)
        elif isinstance(module, tuple(ON_REQUEST)) and "weight" in module._parameters:
            yield _Layer(module, names, False)


def idle_patterns(model: nn.Module, include: Patterns, exclude: Patterns) -> dict[tuple[str, str], list[str]]:
    """Find the patterns that match no layer, each with its option's name, and the names that it could have matched.

    To exclude a layer that stays float anyway, such as a norm, is no mistake.
    """
    if include is None and exclude is None:
        return {}
    modules, idle = modules_in(model), {}
    layers = [name for layer in _layers_in(modules) for name in layer.names]
    others = [name for name, module in modules.items() if module._parameters]
    for option, patterns, found in (("include", include, layers), ("exclude", exclude, layers + others)):
        names = list(dict.fromkeys([*(bare_name(name, model) for name in found), *found]))
        known = set(names)
        for pattern in [] if patterns is None else listed_patterns(patterns):
            is_used = pattern in known if _is_plain_name(pattern) else any(fnmatch(name, pattern) for name in names)
            if not is_used:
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


def _is_or_was_conv1d(module: nn.Module) -> bool:
    return is_conv1d(module) or isinstance(module, TransposedLinear)


def _tied_to_embeddings(modules: Mapping[str, nn.Module], layers: list[_Layer]) -> list[list[_Layer]]:
    """Group each embedding with the layers that share its weight, or that the model declares tied to it."""
    by_module = {layer.module: layer for layer in layers if "weight" in layer.module._parameters}
    if not any(isinstance(module, nn.Embedding) for module in by_module):
        return []
    weights = [s for s in slots_in({n: m for n, m in modules.items() if m in by_module}) if s.name == "weight"]
    groups = tied_groups(weights, list(_libraries.transformers.declared_ties(modules)))
    return [
        [by_module[slot.module] for slot in group]
        for group in groups
        if any(isinstance(slot.module, nn.Embedding) for slot in group)
    ]


def chosen_layers(model: nn.Module, include: Patterns, exclude: Patterns) -> dict[str, nn.Module]:
    """Return the layers to quantize, each by its first name. A stack's name gives the module that holds it."""
    refuse_old_library(type(unwrapped(model)))
    layers = list(_layers_in(modules := modules_in(model)))
    usual = [layer for layer in layers if layer.is_default]
    if not (layers if include is not None else usual):
        raise QRepackError(
            f"A {type(model).__name__} has no Linear or Conv2d layer that is not parametrized, and so nothing to "
            "quantize. An embedding, a Conv1d or a Conv3d is quantized only if `include` names it."
        )
    refuse_idle_patterns(idle_patterns(model, include, exclude))

    def names_rare_layers(pattern: str) -> bool:
        """A pattern such as "encoder.*" takes the usual layers of a whole part, and names no layer in particular."""
        if pattern.rpartition(".")[2] != "*":
            return True
        matches = _matcher(model, pattern, None, or_bare=True)
        return not any(matches(layer.names) for layer in usual)

    naming = [] if include is None else list(filter(names_rare_layers, listed_patterns(include)))
    is_included, is_named = (_matcher(model, patterns, exclude, or_bare=True) for patterns in (include, naming))
    chosen = {names[0] for _, names, is_usual in layers if (is_included if is_usual else is_named)(names)}
    is_allowed = _matcher(model, None, exclude, or_bare=True)
    # GPT-2's last hidden state has a few huge values, which multiply the rounding errors of its head.
    is_like_gpt2 = any(_is_or_was_conv1d(layer.module) for layer in layers if layer.names[0] in chosen)
    for tied in _tied_to_embeddings(modules, layers):
        if any(layer.names[0] in chosen for layer in tied if not layer.is_default):
            # A layer that was left out would keep the floats in memory beside the codes.
            chosen.update(layer.names[0] for layer in tied if is_allowed(layer.names))
        elif is_like_gpt2:
            chosen.difference_update(layer.names[0] for layer in tied if not is_named(layer.names))
    if chosen:
        return {names[0]: module for module, names, _ in layers if names[0] in chosen}
    raise PatternError(
        f"include={include!r} and exclude={exclude!r} leave no layer to quantize. They are shell patterns, such as "
        f"'*.attn.*', that must match a layer's whole name, such as {(usual or layers)[0].names[0]!r}."
    )


def layers_for_codes(modules: Mapping[str, nn.Module]) -> dict[str, str]:
    """Name the layers that take another format's codes, by the key of their weight: Linear, Conv2d and the experts.

    A stack may come whole, or with a weight for each expert. Both keys give the stack's name.
    """
    layers = {}
    for name, module in modules.items():
        if isinstance(module, nn.Linear | nn.Conv2d) and (is_qmodule(module) or has_quantizable_weight(module)):
            layers[f"{name}.weight"] = name
    for name, stack in stacks_in(modules).items():
        layers |= dict.fromkeys([name, *stack.expert_keys(name)], name)
    return layers


class FloatTensor(NamedTuple):
    """A parameter that was not quantized."""

    key: str
    bytes: int
    reason: str

    def __str__(self) -> str:
        return f"Left as floats: {self.key}, {self.bytes / 1e6:,.1f} MB ({self.reason})."


def coverage_of(modules: Mapping[str, nn.Module]) -> tuple[float, list[FloatTensor]]:
    """Return the share of the parameters' float bytes that is quantized, and the largest parameters that are not."""
    quantized, floats, seen = 0, [], set()
    for path, module in modules.items():
        for name, tensor in module._parameters.items():
            if tensor is not None and id(tensor) not in seen:
                seen.add(id(tensor))
                if cell := cell_of(tensor):
                    quantized += cell.weight.shape.numel() * cell.weight.dtype.itemsize
                else:
                    floats.append((tensor.numel() * tensor.itemsize, path, name))
    largest, routers = nlargest(_LISTED_FLOATS, floats, key=itemgetter(0)), routers_in(modules)
    return quantized / max(quantized + sum(size for size, _, _ in floats), 1), [
        FloatTensor(f"{path}.{name}".lstrip("."), size, _why_float(modules[path], name, modules[path] in routers))
        for size, path, name in largest
    ]


def _why_float(module: nn.Module, name: str, is_router: bool) -> str:
    kind = type(module).__name__
    if getattr(module, name).ndim < 2 or name.endswith("bias"):
        return "biases and norms stay float"
    if is_router:
        return "routers stay float"
    if name == "weight" and is_qmodule(module):
        return "its layer is not frozen"
    if name in stacks_of(module) or (name == "weight" and (has_quantizable_weight(module) or is_conv1d(module))):
        return "the patterns or the map leave it out, or it is to be trained"
    if name == "weight" and isinstance(module, tuple(ON_REQUEST)):
        return f"{kind} is quantized only if include names it"
    return f"qrepack has no quantized form of {kind}.{name}"
