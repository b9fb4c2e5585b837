"""Merges adapters into entries. Floats stay floats, and quantized weights end in 8 bits. See Note [Edits]."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice

import torch
from torch import Tensor, nn

from .. import _libraries
from .._adapters.additions import Addition
from .._adapters.edits import Edit, edits_of
from .._adapters.merging import warn_of_growth
from .._entries.forms import Form, part_headers
from .._entries.lazy import Entries, Lazy, LazyTensor, LazyWeight, is_finite, together
from .._entries.state import Quantizations, State
from .._errors import CheckpointError
from .._files.file_contents import Header
from .._libraries.transformers_layers import is_conv1d
from .._libraries.wrappers import bare_name
from .._model.choice import Qtypes, first_qtype
from .._model.freezing import float32_keys
from .._model.inventory import modules_in, slots_in, tied_groups
from .._model.unfolding import stacks_in
from .._runtime.devices import CPU
from .._runtime.memory import release_freed
from .._weight.scheme import Scheme
from .._weight.updating import closest_update, exact_values, updated
from .._weight.weight import Weight
from .fitting import in_shape, wrong_shape


@dataclass(frozen=True)
class Merging:
    """The adapters, and what a merge needs to know of the passes that follow it."""

    additions: Sequence[Addition]
    dtype: torch.dtype | None = None  # This is what the floats will be cast to.
    weights: Qtypes | None = None  # These are the qtypes that are asked for.
    wants_floats: bool = False


@dataclass
class _Target:
    """One tensor of the float model. A stack of experts may be stored as an entry for each."""

    entries: Entries
    is_transposed: bool  # Whether the entries have each matrix the other way round.
    is_split: bool = False


def with_merged(model: nn.Module, state: State, merging: Merging) -> State:
    """Merge into a state that has the model's names."""
    if not merging.additions:
        return state
    modules = modules_in(model)
    edits = _edits_by_module(model, modules, merging.additions)
    keys = {_key(path, name) for path, own in edits.items() for edit in own for name in edit.names}
    entries = _with_ties_spelled_out(modules, state, keys)
    kept = set() if merging.dtype is None else float32_keys(modules, merging.dtype)
    for path, own in edits.items():
        names = dict.fromkeys(name for edit in own for name in edit.names)
        targets = {name: _target(modules[path], path, name, entries, state) for name in names}
        forms = _forms_after(targets, merging, kept)
        if merging.weights is None:
            forms = _with_closest_qtypes(own, targets, forms)
        entries |= _merged(own, targets, forms)
    return replace(state, entries=entries, ties=_untouched_ties(state, entries), quantizations=_map_for(state, entries))


def _key(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def _edits_by_module(
    model: nn.Module, modules: Mapping[str, nn.Module], additions: Sequence[Addition]
) -> dict[str, list[Edit]]:
    # An adapter knows no wrappers. A wrapper comes before the module inside, which then wins.
    paths = {bare_name(path, model): path for path in modules}
    names: dict[nn.Module, list[str]] = {}
    for path, module in modules.items():
        names.setdefault(module, []).append(path)
    edits: dict[str, list[Edit]] = {}
    for addition in additions:
        found = edits_of(addition, model)
        edited = {paths[edit.path] for edit in found}
        for edit in found:
            path = paths[edit.path]
            if not edited.issuperset(names[modules[path]]):
                raise CheckpointError(
                    f"{addition.source} adapts {path}, a layer that the model also uses without the adapter, under "
                    "another name. Load the adapter unmerged."
                )
            edits.setdefault(path, []).append(edit)
    return edits


def _with_ties_spelled_out(modules: Mapping[str, nn.Module], state: State, keys: set[str]) -> Entries:
    """Give each name of a changed tensor its own entry, since an adapter acts under only one of them."""
    entries = dict(state.entries)
    ties = [*_libraries.transformers.declared_ties(modules), *state.ties.items()]
    for group in tied_groups(slots_in(modules), ties):
        stored = [entries[slot.key] for slot in group if slot.key in entries]
        if stored and any(slot.key in keys for slot in group):
            entries = {slot.key: stored[0] for slot in group} | entries
    return entries


def _untouched_ties(state: State, entries: Entries) -> dict[str, str]:
    def is_untouched(key: str) -> bool:
        return entries.get(key) is state.entries.get(key)

    return {key: leader for key, leader in state.ties.items() if is_untouched(key) and is_untouched(leader)}


def _map_for(state: State, entries: Entries) -> Quantizations | None:
    if state.kind != "quanto" or state.quantizations is None:
        return state.quantizations
    result = dict(state.quantizations)
    for name, quantization in state.quantizations.items():
        entry = entries.get(f"{name}.weight")
        if isinstance(entry, LazyWeight) and entry is not state.entries.get(f"{name}.weight"):
            result[name] = quantization._replace(weights=entry.scheme.qtype)
    return result


def _target(module: nn.Module, path: str, name: str, entries: Entries, state: State) -> _Target:
    key = _key(path, name)
    if key in entries:
        shape = tuple(getattr(module, name).shape)
        has_quantos_codes = state.kind == "quanto" and isinstance(entries[key], LazyWeight)
        is_transposed = has_quantos_codes and is_conv1d(module)
        entry = _in_shape(key, entries[key], shape[::-1] if is_transposed else shape)
        return _Target({key: entry}, is_transposed=is_transposed)
    stack = stacks_in({path: module}).get(key)
    if stack is not None and all(expert in entries for expert in stack.expert_keys(key)):
        experts = {expert: _in_shape(expert, entries[expert], stack.layer_shape) for expert in stack.expert_keys(key)}
        return _Target(experts, is_transposed=stack.is_transposed, is_split=True)
    raise CheckpointError(f"An adapter changes {key}, which {state.source} does not hold. Merge into its own base.")


def _in_shape(key: str, entry: Lazy, shape: tuple[int, ...]) -> Lazy:
    if isinstance(entry, LazyWeight) and not entry.shape:
        return in_shape(key, entry, shape)
    if entry.shape != shape:
        raise wrong_shape(key, shape, entry.shape)
    return entry


def _entries_of(targets: Mapping[str, _Target]) -> Entries:
    return {key: entry for target in targets.values() for key, entry in target.entries.items()}


def _forms_after(targets: Mapping[str, _Target], merging: Merging, kept_in_float32: Container[str]) -> dict[str, Form]:
    """A merge works in the dtype that the model will have, as it would in the loaded model."""
    forms = {}
    for key, entry in _entries_of(targets).items():
        dtype = torch.float32 if key in kept_in_float32 else merging.dtype or entry.dtype
        forms[key] = Form(_scheme_after(key, entry, merging), dtype)
    return forms


def _scheme_after(key: str, entry: Lazy, merging: Merging) -> Scheme | None:
    """Return None for values that are left as floats, for a later pass to round onto a grid that is new to them."""
    if not isinstance(entry, LazyWeight) or merging.wants_floats:
        return None
    qtype = entry.scheme.qtype
    asked = "qint8" if merging.weights is None else first_qtype(merging.weights, _names_of(key))
    if asked == qtype != "qint8":
        raise CheckpointError(
            f"{key} is {qtype} already, and rounding it to {qtype} again would lose the adapter. Merge into the float "
            "checkpoint, or leave out weights, which makes the adapted layers qint8."
        )
    if asked != "qint8":
        return None
    if merging.weights is None:
        warn_of_growth(qtype, "A merge", "To keep the size, merge into the float checkpoint.")
    return Scheme("qint8", None, entry.scheme.activation_qtype)


def _names_of(key: str) -> list[str]:
    """List the names by which a pattern chooses a weight. An expert also has those of its stack."""
    name = bare_name(key).removesuffix(".weight").removesuffix(".base_layer")
    stack, _, number = name.rpartition(".")
    is_expert = number.isdigit() and "experts" in stack
    return [name, stack, stack.rpartition(".")[0]] if is_expert else [name]


def _merged(edits: Sequence[Edit], targets: Mapping[str, _Target], forms: Mapping[str, Form]) -> Entries:
    """Describe a module's changed entries. One step makes them all, since an edit may change a weight and a bias."""
    old = _entries_of(targets)
    headers = {key: _headers_of(old[key].shape, form) for key, form in forms.items()}
    parts = iter(together(partial(_make, edits, targets, forms), [*chain.from_iterable(headers.values())]))
    result: Entries = {}
    for key, (scheme, _, _) in forms.items():
        own = tuple(islice(parts, len(headers[key])))
        entry = old[key]
        if scheme is None:
            encoding = entry.scheme.qtype if isinstance(entry, LazyWeight) else entry.encoding
            result[key] = replace(own[0], encoding=encoding)
        else:
            result[key] = LazyWeight(scheme, entry.shape, own)
    return result


def _headers_of(shape: tuple[int, ...], form: Form) -> list[Header]:
    return [Header(shape, form.dtype)] if form.scheme is None else part_headers(form.scheme, shape, form.dtype)


def _with_closest_qtypes(
    edits: Sequence[Edit], targets: Mapping[str, _Target], forms: Mapping[str, Form]
) -> dict[str, Form]:
    """Find out which float8 weights keep their qtype. Only the values can tell, so this merges them in advance."""
    single = _entries_of({name: target for name, target in targets.items() if not target.is_split})
    keys = [key for key, entry in single.items() if forms[key].scheme is not None and _is_float8(entry)]
    result = dict(forms)
    if keys:
        weights, values = _old_and_new(edits, targets, forms)
        for key in keys:
            result[key] = Form(closest_update(weights[key], values[key]).scheme, forms[key].dtype)
    return result


def _is_float8(entry: Lazy) -> bool:
    return isinstance(entry, LazyWeight) and entry.scheme.codes.dtype.is_floating_point


def _make(edits: Sequence[Edit], targets: Mapping[str, _Target], forms: Mapping[str, Form]) -> list[Tensor]:
    weights, values = _old_and_new(edits, targets, forms)
    tensors = []
    for key, form in forms.items():
        scheme = form.scheme
        if scheme is None:
            tensors.append(values.pop(key))
        elif scheme.qtype == "qint8":
            tensors += updated(weights[key], values.pop(key), form.dtype).tensors()
        else:
            weight = closest_update(weights[key], values.pop(key))
            if weight.qtype != scheme.qtype:
                raise CheckpointError(f"{key} changed while it was being merged. Load it again.")
            tensors += weight.tensors()
    return tensors


def _old_and_new(
    edits: Sequence[Edit], targets: Mapping[str, _Target], forms: Mapping[str, Form]
) -> tuple[dict[str, Weight], dict[str, Tensor]]:
    """Return the quantized weights before the edits, and every entry's values after them."""
    stored = _entries_of(targets)
    weights = {key: entry.read() for key, entry in stored.items() if isinstance(entry, LazyWeight)}
    for key, weight in weights.items():
        if forms[key].scheme is not None and _is_float8(stored[key]):  # Its grid may be kept, so it is cast first.
            weights[key] = weight.cast(forms[key].dtype)

    def values_of(key: str) -> Tensor:
        if key in weights:
            return exact_values(weights[key])
        return _own_values(stored[key].values(forms[key].dtype))

    values = {name: _joined(target, [*map(values_of, target.entries)]) for name, target in targets.items()}
    for edit in edits:
        values |= edit.apply({name: values[name] for name in edit.names})
    release_freed()  # The holes that PEFT's temporaries leave would add up to several times the model.
    results = {}
    for name, target in targets.items():
        for key, matrix in zip(target.entries, _cut(target, values.pop(name)), strict=True):
            scheme, dtype = forms[key].scheme, forms[key].dtype
            results[key] = matrix.to(dtype) if scheme is None else matrix
            if not is_finite(results[key]):
                raise CheckpointError(f"Merging makes values of {key} infinite or NaN. Check the adapter's strength.")
    return weights, results


def _own_values(entry: LazyTensor) -> Tensor:
    """Read values that a merge may overwrite. Only a file and a cast surely give new memory each time."""
    return entry.read().to(CPU, copy=entry.place is None and entry.uncast is None)


def _joined(target: _Target, matrices: list[Tensor]) -> Tensor:
    values = torch.stack(matrices) if target.is_split else matrices[0]
    return values.mT.contiguous() if target.is_transposed else values


def _cut(target: _Target, values: Tensor) -> list[Tensor]:
    values = values.mT if target.is_transposed else values
    if target.is_split:  # Each expert gets memory of its own, so that it is freed on its own.
        return [matrix.clone(memory_format=torch.contiguous_format) for matrix in values]
    return [values.contiguous()]
