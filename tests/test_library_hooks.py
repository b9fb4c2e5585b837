"""The wrappers around accelerate and diffusers: when they are installed, and what happens when a library differs."""

from types import ModuleType

import pytest

import qrepack
from qrepack import _libraries

from .support.processes import assert_succeeds


def test_a_library_is_adapted_once_it_is_imported_and_a_weight_is_built():
    code = """
import sys, torch, wrapt, qrepack
sys.modules["diffusers"] = None  # Otherwise quanto imports it.
from optimum import quanto
from qrepack import *
import accelerate
is_wrapped = lambda cls, name: isinstance(vars(cls)[name], wrapt.FunctionWrapper)
assert not is_wrapped(accelerate.hooks.AlignDevicesHook, "init_hook")
to_device(quanto.quantize_weight(torch.ones(2, 2), quanto.qint8, 0, torch.ones(2, 1)), "cpu")
assert is_wrapped(accelerate.hooks.AlignDevicesHook, "init_hook")
del sys.modules["diffusers"]
from diffusers.loaders.lora_pipeline import FluxLoraLoaderMixin
assert is_wrapped(FluxLoraLoaderMixin, "_maybe_expand_lora_state_dict")
"""
    assert_succeeds("-c", code)


@pytest.mark.parametrize("methods", [{}, {"init_hook": lambda self, module, eager: None}])
def test_a_library_that_has_changed_is_named(methods):
    hooks = ModuleType("accelerate.hooks")
    hooks.AlignDevicesHook = type("AlignDevicesHook", (), methods)
    with pytest.raises(qrepack.QRepackError, match=r"accelerate \d.*AlignDevicesHook.init_hook.*\(self module\)"):
        _libraries.accelerate.adapt_hooks(hooks)
