"""Loads a model onto `meta`. That makes every check of a real load, and gives the entries without reading them."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

from .._entries.lazy import Entries, LazyTensor
from .._errors import QRepackWarning
from .placement import Placement
from .planning import Plan


class DryRun(Placement):
    """Afterwards, `entries` has the values of each tensor of the model, by its key."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__(model, "meta")
        self.entries: Entries = {}

    def choose_devices(self, model: nn.Module, plan: Plan) -> None:
        # The model's library has given values to the tensors that it does not need stored.
        initialized = [slot for slot in plan.slots if slot.key not in plan.entries and not slot.tensor.is_meta]
        self.entries = plan.entries | {slot.key: LazyTensor.holding(slot.tensor.detach()) for slot in initialized}


@contextmanager
def without_warnings() -> Iterator[None]:
    """Silence a load that is only a check, whose caller says what it found."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", QRepackWarning)
        yield
