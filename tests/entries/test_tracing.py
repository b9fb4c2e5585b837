import pytest
import torch

import qrepack
from qrepack._entries.forms import Changes, Form, in_forms
from qrepack._entries.lazy import LazyTensor, LazyWeight
from qrepack._entries.tracing import as_entries, as_state_dict
from qrepack._weight.scheme import CODE_TYPES, Scheme, group_size_for

BY_ROWS = {
    "chunk": lambda w: w.chunk(3)[1],
    "odd split": lambda w: torch.split(w, [3, 1, 8], dim=0)[0],
    "swap": lambda w: torch.cat(w.chunk(2, dim=0)[::-1], dim=0),
    "slice": lambda w: w[5:].clone().detach(),
    "slice from the end": lambda w: w[-7:-2, :],
    "kernel of one": lambda w: w.view(12, 256, 1, 1)[:, :, 0, 0].contiguous(),
    "squeeze": lambda w: w.unsqueeze(2).squeeze(),
}
BY_VALUES = {
    "transpose": lambda w: w.T.contiguous(),
    "columns": lambda w: w.chunk(2, dim=1)[1],
    "every other row": lambda w: w[::2],
    "one row": lambda w: w[3],
    "reshape": lambda w: w.reshape(6, -1),
    "join columns": lambda w: torch.cat([w, w], dim=1),
    "arithmetic": lambda w: w + 1 if torch.all(w < 100) else w,
}


@pytest.mark.parametrize("qtype", ["qint8", "qint4", None])
@pytest.mark.parametrize("name", BY_ROWS | BY_VALUES)
def test_a_traced_step_gives_what_it_gives_on_values(name, qtype):
    step, values = (BY_ROWS | BY_VALUES)[name], torch.randn(12, 256)
    lazy = LazyTensor((12, 256), torch.float32, values.clone)
    if qtype:
        scheme = Scheme(qtype, group_size_for(lazy.shape[1]) if CODE_TYPES[qtype].has_groups else None)
        lazy = in_forms({"w": lazy}, {"w": Form(scheme, torch.float32)}, Changes())["w"]
    found = as_entries({"w": step(as_state_dict({"w": lazy})["w"])})["w"]
    expected = step(lazy.values().read())
    assert found.shape == expected.shape
    assert torch.equal(found.values().read(), expected)
    assert isinstance(found, LazyWeight) == (qtype is not None and name in BY_ROWS)
    assert isinstance(found, LazyWeight) or (found.encoding is not None) == (qtype is not None)


def test_a_change_in_place_is_refused():
    with pytest.raises(qrepack.CheckpointError, match="in place"):
        as_state_dict({"w": LazyTensor.full((2, 2), 1, torch.float32)})["w"].mul_(2)
