"""Chooses the layers to quantize and their qtypes, from the patterns, and says why the others stay float."""

from collections.abc import Callable, Collection, Container, Iterable, Iterator, Mapping, Sequence
from difflib import get_close_matches
from fnmatch import fnmatch
from heapq import nlargest
from operator import itemgetter
from typing import NamedTuple

from torch import nn

from .. import _libraries
from .._errors import QRepackError, warn
from .._libraries.classes import refuse_old_library
from .._libraries.transformers_layers import is_conv1d, routers_in, stacks_of
from .._libraries.wrappers import bare_name, unwrapped
from .._tensor.cell import cell_of
from .._weight.scheme import CODE_TYPES, Quantization
from .choice import Choice, Patterns
from .inventory import identity, modules_in, slots_in, tied_groups
from .qmodules import has_quantizable_weight, is_qmodule
from .recipe import LayerRecipe, Recipe, made_for_another_model
from .repeated_blocks import outside_blocks
from .subclasses import ON_REQUEST
from .unfolding import Stack, TransposedLinear, stacks_in

# This tells whether a checkpoint gives a head, by its keys, the same values as an embedding, by its keys.
TieTest = Callable[[list[str], list[str]], bool]
LISTED_FLOATS = 5


class PatternError(QRepackError, ValueError):
    """A pattern of `weights`, `include` or `exclude` does not do what it must have been meant to."""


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

    @property
    def name(self) -> str:
        return self.names[0]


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


def idle_patterns(
    model: nn.Module, include: Patterns, exclude: Patterns, weights: Patterns = None
) -> dict[tuple[str, str], list[str]]:
    """Find the patterns that match no layer, each with its option's name, and the names that it could have matched.

    To exclude a layer that stays float anyway, such as a norm, is no mistake.
    """
    if include is None and exclude is None and weights is None:
        return {}
    modules, idle = modules_in(model), {}
    layers = [name for layer in _layers_in(modules) for name in layer.names]
    others = [name for name, module in modules.items() if module._parameters]
    options = ("weights", weights, layers), ("include", include, layers), ("exclude", exclude, layers + others)
    for option, patterns, found in (option for option in options if option[1] is not None):
        names = list(dict.fromkeys([*(bare_name(name, model) for name in found), *found]))
        known = set(names)
        for pattern in listed_patterns(patterns):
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


class Selection(NamedTuple):
    """The layers to quantize, each by its first name."""

    modules: dict[str, nn.Module]  # A stack's name gives the module that holds it.
    quantizations: dict[str, Quantization]
    named: set[str]  # A pattern of `weights` names these layers in particular.
    spared: dict[str, Quantization]  # These stay float only because no pattern asks for them.


def chosen_layers(model: nn.Module, choice: Choice, are_tied: TieTest | None = None) -> Selection:
    """Apply a choice to a model. Without `are_tied`, the model's own tensors show which heads are tied."""
    refuse_old_library(type(unwrapped(model)))
    modules = modules_in(model)
    layers = list(_layers_in(modules))
    usual = [layer for layer in layers if layer.is_default]
    weights = None if isinstance(choice.weights, str) else list(choice.weights)
    if not (usual if choice.include is None and weights is None else layers):
        raise QRepackError(
            f"A {type(model).__name__} has no Linear or Conv2d layer that is not parametrized, and so nothing to "
            "quantize. An embedding, a Conv1d or a Conv3d is quantized only if `include` names it."
        )
    refuse_idle_patterns(idle_patterns(model, choice.include, choice.exclude, weights))

    outside = outside_blocks(modules)
    firsts = _first_matches(model, layers, weights)
    naming = set(_naming_patterns(model, weights, [layer for layer in usual if layer.module not in outside]))
    named = {name for name, pattern in firsts.items() if pattern in naming}
    is_included = _matcher(model, weights if choice.include is None else choice.include, choice.exclude, or_bare=True)
    is_named_by_include = _matcher(model, _naming_patterns(model, choice.include, usual), choice.exclude, or_bare=True)
    particular = named | {layer.name for layer in layers if is_named_by_include(layer.names)}
    qtypes = {
        layer.name: qtype
        for layer in layers
        if layer.name in firsts and (qtype := choice.qtype_by_pattern[firsts[layer.name]])
        if is_included(layer.names) and (layer.is_default or layer.name in particular)
    }

    # These layers are quantized only on request. Any `include` that matches them is one.
    delicate = {layer.name for layer in layers if layer.module in outside and _is_below_8_bits(qtypes.get(layer.name))}
    spared: set[str] = set()
    is_allowed = _matcher(model, None, choice.exclude, or_bare=True)
    # GPT-2's last hidden state has a few huge values, which multiply the rounding errors of its head.
    is_like_gpt2 = any(_is_or_was_conv1d(layer.module) for layer in layers if layer.name in qtypes)
    for tied in _tied_to_embeddings(modules, layers):
        embeddings = [layer for layer in tied if not layer.is_default]
        shared = next((qtypes[layer.name] for layer in embeddings if layer.name in qtypes), None)
        if shared is not None:
            # A layer that was left out would keep the floats in memory beside the codes.
            qtypes |= {layer.name: shared for layer in tied if is_allowed(layer.names) and layer.name not in named}
        elif is_like_gpt2:
            spared |= {layer.name for layer in tied} - particular
        else:
            # Codes would come on top of the floats, which the embedding keeps anyway.
            heads = (layer for layer in tied if layer.is_default and layer.name in qtypes)
            delicate |= {head.name for head in heads if _stays_tied(head, embeddings, are_tied)}
    if choice.include is None:
        spared |= delicate - named - {layer.name for layer in layers if is_qmodule(layer.module)}

    wanted = {layer.name: choice.quantization_for(qtypes[layer.name]) for layer in layers if layer.name in qtypes}
    if choice.exclude is not None and wanted.keys() <= spared:  # To exclude all the others is to ask for these.
        spared.clear()
    chosen = {layer.name: layer.module for layer in layers if layer.name in wanted and layer.name not in spared}
    if not wanted:
        raise _nothing_chosen(choice, (usual or layers)[0].name)
    if not chosen:
        warn(f"Nothing is quantized, since {min(wanted)} stays float by default. To quantize it, pass `include`.")
    quantizations = {name: wanted.pop(name) for name in chosen}
    return Selection(chosen, quantizations, named, spared=wanted)


def _is_below_8_bits(qtype: str | None) -> bool:
    return qtype is not None and CODE_TYPES[qtype].bits < 8


def _first_matches(model: nn.Module, layers: list[_Layer], patterns: list[str] | None) -> dict[str, str]:
    """Find the first pattern of `weights` that matches each layer. Warn of one that never comes first."""
    if patterns is None:
        return {layer.name: "*" for layer in layers}
    ranks = {pattern: rank for rank, pattern in enumerate(patterns)}
    pattern_set = _PatternSet(patterns)
    firsts = {}
    shadows: dict[str, str] = {}
    for layer in layers:
        matching = pattern_set.matching({*layer.names, *(bare_name(name, model) for name in layer.names)})
        if matching:
            firsts[layer.name] = min(matching, key=ranks.__getitem__)
            shadows |= dict.fromkeys(matching, firsts[layer.name])
    winners = {"*", *firsts.values()}
    for pattern in patterns:
        if pattern not in winners:
            warn(
                f"weights has the pattern {pattern!r} after {shadows[pattern]!r}, and so it gets no layer. The first "
                "match wins. Put the narrower pattern first."
            )
    return firsts


def _naming_patterns(model: nn.Module, patterns: Patterns, usual: list[_Layer]) -> list[str]:
    """A pattern such as "encoder.*" takes the usual layers of a whole part, and names no layer in particular."""

    def names_layers(pattern: str) -> bool:
        if pattern.rpartition(".")[2] != "*":
            return True
        matches = _matcher(model, pattern, None, or_bare=True)
        return not any(matches(layer.names) for layer in usual)

    return [] if patterns is None else list(filter(names_layers, listed_patterns(patterns)))


def _stays_tied(head: _Layer, embeddings: list[_Layer], are_tied: TieTest | None) -> bool:
    """A config may declare a tie that the values belie, as flan-T5's does."""
    if are_tied is not None:
        embedding_keys = [f"{name}.weight" for layer in embeddings for name in layer.names]
        return are_tied([f"{name}.weight" for name in head.names], embedding_keys)
    weight, *tables = (layer.module.get_parameter("weight") for layer in (head, *embeddings))
    return weight.is_meta or identity(weight) in map(identity, tables)


def _nothing_chosen(choice: Choice, example: str) -> PatternError:
    weights = "" if isinstance(choice.weights, str) else f"weights={choice.weights!r:.200}, "
    return PatternError(
        f"{weights}include={choice.include!r} and exclude={choice.exclude!r} leave no layer to quantize. They are "
        f"shell patterns, such as '*.attn.*', that must match a layer's whole name, such as {example!r}."
    )


def spared_in(model: nn.Module, qtype: str) -> set[str]:
    """Name the layers of a quantized checkpoint that become floats, rather than be rounded again to this qtype."""
    modules = modules_in(model)
    outside = outside_blocks(modules) if _is_below_8_bits(qtype) else ()
    return {name for name, module in modules.items() if module in outside}


def unexcluded(model: nn.Module, exclude: Patterns) -> set[nn.Module]:
    """Find the layers that `exclude` leaves to be quantized, if only on request."""
    is_allowed = _matcher(model, None, exclude, or_bare=True)
    return {layer.module for layer in _layers_in(modules_in(model)) if is_allowed(layer.names)}


def layer_shapes(model: nn.Module) -> dict[str, tuple[int, ...]]:
    """Give each layer that is quantized by default, and each expert, the shape that its weight has as a Linear's."""
    modules = modules_in(model)
    adapters = _libraries.peft.bases_of_adapters(modules)
    shapes: dict[str, tuple[int, ...]] = {}
    for layer in _layers_in(modules):
        if layer.is_default and layer.name not in adapters:
            shapes |= _shapes_in(layer)
    return shapes


def _shapes_in(layer: _Layer) -> dict[str, tuple[int, ...]]:
    if stacks_of(layer.module):
        stack = Stack(layer.module, layer.name.rpartition(".")[2])
        return {f"{layer.name}.{number}": stack.layer_shape for number in range(stack.shape[0])}
    shape = tuple(layer.module.get_parameter("weight").shape)
    return {layer.name: shape[::-1] if is_conv1d(layer.module) else shape}


def layers_by_recipe(model: nn.Module, recipe: Recipe) -> dict[str, LayerRecipe]:
    """Return the layers and the experts that a recipe quantizes, by the model's names, or raise if it is another's."""
    shapes = {name: shape for layer in _layers_in(modules_in(model)) for name, shape in _shapes_in(layer).items()}
    names = {bare_name(name, model): name for name in shapes}
    kind = type(unwrapped(model)).__name__
    for name, layer in recipe.layers.items():
        if name not in names:
            raise made_for_another_model(f"it has the layer {name}, which this {kind} lacks")
        if shapes[names[name]] != layer.shape:
            raise made_for_another_model(f"{name} had the shape {list(layer.shape)}, not {list(shapes[names[name]])}")
    for name in layer_shapes(model):
        if bare_name(name, model) not in recipe.layers:
            raise made_for_another_model(f"it lacks the layer {name} of this {kind}")
    return {names[name]: layer for name, layer in recipe.layers.items() if layer.quantization is not None}


def selection_by_recipe(model: nn.Module, recipe: Recipe) -> Selection:
    refuse_old_library(type(unwrapped(model)))
    found = layers_by_recipe(model, recipe)
    modules = {}
    quantizations = {}
    for layer in _layers_in(modules_in(model)):
        own = found.get(f"{layer.name}.0" if stacks_of(layer.module) else layer.name)  # A stack has one scheme.
        if own is not None and own.quantization is not None:
            modules[layer.name] = layer.module
            quantizations[layer.name] = own.quantization
    return Selection(modules, quantizations, named=set(modules), spared={})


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


def coverage_of(modules: Mapping[str, nn.Module], calibrated: Container[str] = ()) -> tuple[float, list[FloatTensor]]:
    """Return the share of the parameters' float bytes that is quantized, and the largest parameters that are not.

    `calibrated` names the layers for which a recipe has decided.
    """
    quantized, floats, seen = 0, [], set()
    for path, module in modules.items():
        for name, tensor in module._parameters.items():
            if tensor is not None and id(tensor) not in seen:
                seen.add(id(tensor))
                if cell := cell_of(tensor):
                    quantized += cell.weight.shape.numel() * cell.weight.dtype.itemsize
                else:
                    floats.append((tensor.numel() * tensor.itemsize, path, name))
    largest, routers = nlargest(LISTED_FLOATS, floats, key=itemgetter(0)), routers_in(modules)
    outside = outside_blocks(modules)
    listed = []
    for size, path, name in largest:
        is_by_recipe = name == "weight" and path in calibrated
        reason = "the recipe leaves it so" if is_by_recipe else _why_float(modules[path], name, routers, outside)
        listed.append(FloatTensor(f"{path}.{name}".lstrip("."), size, reason))
    total = quantized + sum(size for size, _, _ in floats)
    return quantized / max(total, 1), listed


def _why_float(module: nn.Module, name: str, routers: Container[nn.Module], outside: Container[nn.Module]) -> str:
    kind = type(module).__name__
    if getattr(module, name).ndim < 2 or name.endswith("bias"):
        return "biases and norms stay float"
    if module in routers:
        return "routers stay float"
    if name == "weight" and is_qmodule(module):
        return "its layer is not frozen"
    if name == "weight" and module in outside and has_quantizable_weight(module):
        return "below 8 bits the layers outside the blocks stay float, or the patterns leave it out"
    if name in stacks_of(module) or (name == "weight" and (has_quantizable_weight(module) or is_conv1d(module))):
        return "the patterns or the map leave it out, or it is to be trained"
    if name == "weight" and isinstance(module, tuple(ON_REQUEST)):
        return f"{kind} is quantized only if include names it"
    return f"qrepack has no quantized form of {kind}.{name}"
