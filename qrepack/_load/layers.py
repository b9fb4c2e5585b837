"""Chooses the layers that a load quantizes, and gives the model quanto's modules for them."""

from collections.abc import Mapping

from torch import nn

from .. import _libraries
from .._entries.lazy import Lazy, LazyWeight, is_quantized_entry
from .._entries.state import Quantizations, State
from .._errors import CheckpointError, warn
from .._formats.quanto import spelled
from .._formats.quanto_maps import derive_map
from .._libraries.wrappers import unwrapped
from .._model.inventory import modules_in, slots_in, tied_groups
from .._model.module_methods import give_methods
from .._model.qmodules import is_qmodule, quantization_of, replace_modules, to_qmodule
from .._model.selection import layers_for_codes, spared_in
from .._model.unfolding import experts_for, stacks_in, unfold_stack
from .._weight.scheme import Quantization
from .options import LoadOptions


def choose_layers(model: nn.Module, state: State, options: LoadOptions) -> Quantizations:
    """Return the map for a load. The state has the model's names."""
    if state.kind == "quanto":
        stored = _derived_map(model, state) if state.quantizations is None else state.quantizations
        if options.weights is not None:
            _check_agreement(model, stored, state, options)
        return stored
    if options.layers_in_training is not None:
        return _without_new_layers(model, options.layers_in_training, state)
    # Some converters mark a file whose weights they have all left as floats.
    if state.kind == "foreign" and any(map(is_quantized_entry, state.entries.values())):
        layers = _foreign_layers(model, state, options)
    elif options.weights is not None:
        layers = options.selection_in(model, state.entries).quantizations
    else:
        layers = state.quantizations or {}
        if any(entry.activations for entry in layers.values()):
            warn("A float checkpoint has no scales for the map's activations. Calibrate the model before you use it.")
    return _without_new_layers(model, layers, state)


def _derived_map(model: nn.Module, state: State) -> Quantizations:
    scaled = {name: module for name, module in modules_in(model).items() if hasattr(module, "output_scale")}
    known = {name: quantization_of(module).weights if is_qmodule(module) else None for name, module in scaled.items()}
    return derive_map(spelled(state.entries), known, state.source)


def _foreign_layers(model: nn.Module, state: State, options: LoadOptions) -> Quantizations:
    """Without patterns, the layers are those that the checkpoint has quantized and that can take its codes."""
    if options.has_patterns:
        return options.selection_in(model, state.entries).quantizations
    qtype = None if options.weights is None else str(options.weights)
    spared = set() if qtype is None else spared_in(model, qtype)
    layers = {}
    for key, name in layers_for_codes(modules_in(model)).items():
        entry = state.entries.get(key)
        if entry is None or not is_quantized_entry(entry) or len(entry.shape) < 2:
            continue
        if qtype is None and key == name:
            continue  # The codes of a whole stack of experts have no exact form, so the stack becomes floats.
        if qtype is None:
            layers[name] = Quantization(exact_qtype(key, entry, state.source), None)
        elif name not in spared or has_qtype(entry, qtype):
            layers[name] = options.choice.quantization_for(qtype)
    if options.strict and not layers:
        raise CheckpointError(
            f"{state.source} is quantized, but in no Linear or Conv2d layer of this "
            f"{type(unwrapped(model)).__name__}. Check the class and the config. If they are right, convert the file "
            "with to='float', and load that with `weights`."
        )
    return layers


def has_qtype(entry: Lazy, qtype: str | None) -> bool:
    return isinstance(entry, LazyWeight) and entry.scheme.qtype == qtype


def exact_qtype(key: str, entry: Lazy, source: object) -> str:
    """Name the qtype that holds a quantized entry's codes as they are, or raise if there is none."""
    if isinstance(entry, LazyWeight):
        return entry.scheme.qtype
    raise CheckpointError(
        f"{source} holds {key} as {entry.encoding}, which has no exact form in quanto. Pass `weights`, such as "
        "weights='qint8' (--weights on the command line), to quantize it again."
    )


def _check_agreement(model: nn.Module, stored: Quantizations, state: State, options: LoadOptions) -> None:
    """Refuse a checkpoint that is quantized otherwise. Without patterns, it decides which layers stay float."""
    modules = modules_in(model)
    selection = options.selection_in(model, state.entries)
    asked = selection.quantizations

    def layer_named(name: str) -> nn.Module | str:
        """A module may have several names. A float stack is no module yet, and its name stands for its experts."""
        if name in modules:
            return modules[name]
        stack = name.rpartition(".")[0]
        return name if stack in modules else stack

    found = {layer_named(name): entry.weights for name, entry in stored.items() if entry.weights}
    wanted = {layer_named(name): entry.weights for name, entry in asked.items()}
    # Other tools, and earlier versions, quantize the layers that stay float by default.
    spared = {layer_named(name): entry.weights for name, entry in selection.spared.items()}
    wanted |= {layer: qtype for layer, qtype in spared.items() if layer in found}
    if found and not options.has_patterns:
        wanted = dict.fromkeys(found, str(options.weights))
    experts = (name for name in stored if name.rpartition(".")[2].isdigit())
    for name in (*modules, *asked, *experts):
        layer = layer_named(name)
        if found.get(layer) != wanted.get(layer):
            raise CheckpointError(
                f"{state.source} is quantized already, and holds {name} as {found.get(layer) or 'floats'}, not as "
                f"{wanted.get(layer) or 'floats'}. Leave out weights, include and exclude to load it as it is, or name "
                "the float checkpoint."
            )


def refuse_other_groups(state: State, group_size: int | None) -> None:
    """Refuse a checkpoint of quanto's whose groups are not those asked for. Its entries have the model's shapes."""
    if group_size is None or state.kind != "quanto":
        return
    for key, entry in state.entries.items():
        if not isinstance(entry, LazyWeight) or not entry.shape:
            continue
        if entry.scheme.group_size != Quantization(entry.scheme.qtype, None, group_size).group_size_in(entry.shape):
            raise CheckpointError(
                f"{state.source} is quantized already, and holds {key} in other groups than {group_size}. Leave out "
                "group_size to load it as it is, or name the float checkpoint."
            )


def _without_new_layers(model: nn.Module, layers: Quantizations, state: State) -> Quantizations:
    """Leave out the layers, such as a new head, whose weights the checkpoint lacks. They have yet to be trained."""
    modules = modules_in(model)
    absent = {f"{name}.weight" for name in layers if name in modules} - state.entries.keys()
    if not absent:
        return layers
    ties = [*_libraries.transformers.declared_ties(modules), *state.ties.items()]
    new = set()
    for group in tied_groups(slots_in(modules), ties):
        if not any(slot.key in state.entries for slot in group):
            new |= {slot.key for slot in group if slot.key in absent and not is_qmodule(slot.module)}
    return {name: entry for name, entry in layers.items() if f"{name}.weight" not in new}


def unfold_experts(model: nn.Module, quantizations: Quantizations, state: State) -> Quantizations:
    """Unfold each stack that the map names, whole or by its experts. Return the map with an entry for each expert.

    See Note [Unfolded layers].
    """
    layers = dict(quantizations)
    stacks = stacks_in(modules_in(model))
    named_by_expert = {name.rpartition(".")[0] for name in layers} if stacks else set()
    for key, stack in stacks.items():
        whole = layers.pop(key, None)
        is_stored = key in state.entries or f"{key}.0.weight" in state.entries
        if whole is not None and (is_stored or key in named_by_expert):
            for number in range(stack.shape[0]):
                layers.setdefault(f"{key}.{number}", whole)
            named_by_expert.add(key)
        if key in named_by_expert and not stack.is_unfolded:
            unfold_stack(stack.module, stack.name, experts_for(stack.module, stack.name))
    return layers


def with_groups_kept(quantizations: Quantizations, state: State) -> Quantizations:
    """Keep the groups of another format's codes that have their layer's qtype, unless other groups are asked for."""
    layers = dict(quantizations)
    for name, wanted in quantizations.items() if state.kind == "foreign" else ():
        entry = state.entries.get(f"{name}.weight")
        if wanted.group_size is None and isinstance(entry, LazyWeight) and entry.scheme.qtype == wanted.weights:
            layers[name] = Quantization.of(entry.scheme, entry.shape, wanted.activations)
    return layers


def apply_map(model: nn.Module, quantizations: Mapping[str, Quantization]) -> dict[str, str]:
    """Quantize the modules that the map names. Return the entries that it could not apply, with what it found."""
    modules = modules_in(model)
    unmatched, replacements = {}, {}
    for name, quantization in quantizations.items():
        module = modules.get(name)
        qmodule = None if module is None else to_qmodule(module, name, quantization)
        if qmodule is None:
            unmatched[name] = "no module" if module is None else f"a module of type {type(module).__name__}"
        elif module is model and qmodule is not model:
            raise CheckpointError(
                f"The quantization map's entry {name!r}: expected a submodule, found the model itself, which cannot "
                "be replaced. Put it inside a torch.nn.Sequential, and prefix the keys with '0.'."
            )
        elif qmodule is not module:
            replacements[id(module)] = qmodule
    replace_modules(modules.values(), replacements)
    give_methods(replacements.get(id(module), module) for name, module in modules.items() if name in quantizations)
    return unmatched
