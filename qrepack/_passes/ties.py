"""Makes tied tensors one entry, and gives a slot that the source leaves out the entry of one that it is tied to."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from torch import Tensor, nn

from .. import _libraries
from .._entries.lazy import Entries, Lazy, LazyTensor, LazyWeight
from .._entries.state import State
from .._errors import warn
from .._model.inventory import Slot
from .._tensor.cell import weight_of, why_unreadable
from .._weight.weight import same_bytes


def with_ties(state: State, groups: Sequence[list[Slot]]) -> State:
    entries = dict(state.entries)
    for group in groups:
        if len(group) > 1:
            entries |= _entries_of_group(group, state)
    return replace(state, entries=entries)


def _entries_of_group(group: list[Slot], state: State) -> Entries:
    """Tied tensors that were saved with different values come apart."""
    entries = state.entries
    stored = [slot for slot in group if slot.key in entries]
    frozen = [slot for slot in stored if state.kind == "quanto" and isinstance(entries[slot.key], LazyWeight)]
    floats = [slot for slot in stored if slot not in frozen]
    result: Entries = {}
    for index, slot in enumerate(stored):
        entry = entries[slot.key]
        earlier = (other for other in stored[:index] if slot not in frozen or other.scheme == slot.scheme)
        twin = next((other for other in earlier if have_same_values(entries[other.key], entry)), None)
        result[slot.key] = entry if twin is None else result[twin.key]
    for slot in group:
        is_incomplete = any(key in entries for key in slot.frozen_keys())
        if slot in stored or is_incomplete:
            continue
        if slot.scheme is None:
            donors = floats + frozen
        else:  # A quantized module takes a float weight too, and quantizes it on the fly.
            donors = [other for other in frozen if other.scheme == slot.scheme] + floats
        if donors:
            result[slot.key] = result[donors[0].key]
        if donors and slot.scheme is None and donors[0] in frozen:
            warn(
                f"{slot.key} is tied to {donors[0].key}, which the checkpoint holds only quantized, so it is quantized "
                "too. If it was a float tensor in the saved model, save it as well."
            )
    return result


def without_tied_copies(state: State, groups: Sequence[list[Slot]]) -> State:
    """Drop the entries that the file only ties to another, where that one alone could stand in for them."""
    if not state.ties:
        return state
    entries = dict(state.entries)
    for group in groups:
        followers = [slot.key for slot in group if slot.key in state.ties]
        stored = {slot.key for slot in group if slot.key in entries and slot.key not in followers}
        if len(stored) == 1 and stored == {state.ties[key] for key in followers}:
            for key in followers:
                entries.pop(key, None)
    return replace(state, entries=entries)


def are_tied(entries: Mapping[str, Lazy], head_keys: Sequence[str], embedding_keys: Sequence[str]) -> bool:
    """Tell whether a head that the model ties to an embedding stays tied, when they are given these entries."""
    heads = [entries[key] for key in head_keys if key in entries]
    tables = [entries[key] for key in embedding_keys if key in entries]
    return not heads or not tables or any(have_same_values(heads[0], table) for table in tables)


def have_same_values(first: Lazy, second: Lazy) -> bool:
    if first is second:
        return True
    if isinstance(first, LazyWeight) and isinstance(second, LazyWeight):
        is_alike = first.scheme == second.scheme
        return is_alike and all(map(have_same_values, first.parts[::-1], second.parts[::-1]))
    if isinstance(first, LazyWeight) or isinstance(second, LazyWeight) or first.header != second.header:
        return False
    if first.place is not None and second.place is not None:
        return first.place.has_same_bytes(second.place)
    ours = first.peek()
    theirs = second.peek()
    if not why_unreadable(ours) and not why_unreadable(theirs):
        return weight_of(ours).equals(weight_of(theirs))
    return type(ours) is Tensor and type(theirs) is Tensor and same_bytes(ours, theirs)


def with_abandoned_ties(modules: Mapping[str, nn.Module], groups: Sequence[list[Slot]], entries: Entries) -> Entries:
    """Copy a tensor that was saved once to the key that is no longer tied to it. An untied head is never copied."""
    alone = {group[0].key: group[0] for group in groups if len(group) == 1 and group[0].scheme is None}
    for tie in _libraries.transformers.possible_ties(modules):
        for stored, absent in (tie, tie[::-1]):
            if absent in alone and absent not in entries and isinstance(entries.get(stored), LazyTensor):
                is_head = isinstance(alone[absent].module, nn.Linear) and alone[absent].name == "weight"
                if not is_head:
                    entries = with_copy(entries, stored, absent)
    return entries


def with_copy(entries: Entries, key: str, new_key: str) -> Entries:
    """Offer a tensor under a second key, for a slot that must get memory of its own."""
    tensor = entries[key].values()
    if tensor.place is None:  # It may be one that can be read only once.
        tensor = LazyTensor.holding(tensor.read(), tensor.key)
    return entries | {key: tensor, new_key: tensor}
