"""Remembers which of a model's tensors were mapped without a check. See Note [Checksums]."""

from collections.abc import Iterable
from weakref import WeakKeyDictionary

from torch import nn

from .._files.checksums import Check, refuse_damaged

# It is kept out of the modules, which may be pickled.
_UNCHECKED = WeakKeyDictionary[nn.Module, list[Check]]()


def remember_mapped(modules: Iterable[nn.Module], checks: list[Check]) -> None:
    """Each module gets the whole list, since any part of the model may be saved alone."""
    if checks:
        _UNCHECKED.update(dict.fromkeys(modules, checks))


def check_mapped(model: nn.Module) -> None:
    """Raise if a mapped tensor is damaged, before a save vouches for it with a new checksum."""
    lists = {id(checks): checks for checks in map(_UNCHECKED.get, model.modules()) if checks}
    checks = [check for listed in lists.values() for check in listed]
    # A file that has been replaced since can no longer be opened.
    readable = {file for file in {check.file for check in checks} if file.is_unchanged()}
    refuse_damaged(check for check in checks if check.file in readable)
