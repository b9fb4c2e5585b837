"""Ctrl-C may come at any line. A second call must then finish the job."""

import copy
import functools
import gc
import itertools
import linecache
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import qrepack
from qrepack._offload.scheduler import lending_lock
from tests.support.weights import assert_same_bits, assert_same_state

PACKAGE = str(Path(qrepack.__file__).parent)


def interrupted(call, line_count):
    """Runs a call, with KeyboardInterrupt at the given line of qrepack's. Tells whether the call got that far."""
    lines = itertools.count()

    def trace(frame, event, _):
        if not frame.f_code.co_filename.startswith(PACKAGE):
            return None
        is_line = event == "line" and frame.f_lineno not in lines_without_signals(frame.f_code.co_filename)
        if is_line and next(lines) == line_count:
            raise KeyboardInterrupt
        return trace

    gc.disable()  # A collection would run the finalizers of other tests' models, at a line that depends on them.
    sys.settrace(trace)
    try:
        call()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(None)
        gc.enable()
        assert not lending_lock._is_owned()
    return next(lines) > line_count


@functools.cache
def lines_without_signals(path):
    """A `try` and the end of a `with` count as lines. An exception there would skip the exit, as no real signal can."""
    return {n + 1 for n, line in enumerate(linecache.getlines(path)) if line.lstrip().startswith(("with ", "try:"))}


def model_with_a_shared_layer():
    shared = nn.Linear(16, 16)
    return nn.Sequential(shared, nn.LayerNorm(16), shared, nn.Linear(16, 16)).requires_grad_(False)


@pytest.fixture(autouse=True)
def _gradients_stay_on():
    with torch.enable_grad():
        yield


def test_a_second_quantize_finishes():
    dense, inputs = model_with_a_shared_layer(), torch.randn(2, 16)
    expected = qrepack.quantize(copy.deepcopy(dense), "qint8")
    for line in itertools.count():
        model = copy.deepcopy(dense)
        if not interrupted(lambda model=model: qrepack.quantize(model, "qint8"), line):
            break
        qrepack.quantize(model, "qint8")
        assert [type(layer) for layer in model] == [type(layer) for layer in expected], line
        assert model[0] is model[2]
        assert_same_state(model.state_dict(), expected.state_dict())
        assert_same_bits(model(inputs), expected(inputs))
    assert line > 100


def test_a_second_remove_finishes():
    expected, inputs = qrepack.quantize(model_with_a_shared_layer(), "qint8"), torch.randn(2, 16)
    for line in itertools.count():
        model = copy.deepcopy(expected)
        handle = qrepack.offload(model, "cpu", max_memory=3500)
        if not interrupted(handle.remove, line):
            break
        handle.remove()
        assert [type(p) for p in model.parameters()] == [type(p) for p in expected.parameters()], line
        assert_same_state(copy.deepcopy(model).state_dict(), expected.state_dict())
        assert_same_bits(model.double()(inputs.double()), copy.deepcopy(expected).double()(inputs.double()))
    assert line > 100


@pytest.mark.parametrize("call", ["sleep", "wake"])
def test_an_interrupted_sleep_or_wake_loses_nothing(call):
    original, inputs = nn.Linear(4, 4), torch.randn(2, 4)
    original.weight.requires_grad_(False)
    for line in itertools.count():
        model = copy.deepcopy(original)
        handle = qrepack.offload(model, "cpu", max_memory=3500)
        model.bias.data += 1
        if call == "wake":
            handle.sleep()
        if not interrupted(handle.sleep if call == "sleep" else lambda model=model: model(inputs), line):
            break
        with torch.enable_grad():
            model(inputs).sum().backward()
        handle.remove()
        assert (type(model.bias), model.bias.grad.tolist()) == (nn.Parameter, [2] * 4), line
        assert_same_bits(model.bias, original.bias + 1)
    assert line > 100
