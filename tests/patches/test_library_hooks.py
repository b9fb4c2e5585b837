"""The wrappers around accelerate and diffusers: when they are installed, and what happens when a library differs."""

import inspect
import sys
from importlib import import_module
from importlib.util import find_spec
from operator import attrgetter
from types import FunctionType, ModuleType

import pytest

import qrepack
from qrepack._patches import table
from qrepack._patches.overrides import Change, ChangeSet
from tests.support.libraries import IS_VERSION_5
from tests.support.processes import assert_succeeds


def test_a_library_is_adapted_once_it_is_imported_and_a_public_name_is_used():
    code = """
import sys, torch, qrepack
sys.modules["diffusers"] = None  # Otherwise quanto imports it.
from optimum import quanto
import accelerate
is_wrapped = lambda cls, name: "qrepack" in getattr(cls, name).__code__.co_filename
assert not is_wrapped(accelerate.hooks.AlignDevicesHook, "init_hook")
qrepack.to_device
assert is_wrapped(accelerate.hooks.AlignDevicesHook, "init_hook")
del sys.modules["diffusers"]
from diffusers.loaders.lora_pipeline import FluxLoraLoaderMixin
assert is_wrapped(FluxLoraLoaderMixin, "_maybe_expand_lora_state_dict")
"""
    assert_succeeds("-c", code)


def layer_over(monkeypatch, **methods):
    """A layer with one change, to a module that claims to be accelerate's."""
    module = ModuleType("accelerate.made_up")
    module.Hook = type("Hook", (), methods)
    monkeypatch.setitem(sys.modules, module.__name__, module)
    change = Change("accelerate.made_up:Hook.attach", "module", lambda original, *args: ("ours", original(*args)))
    layer = ChangeSet("a test", 0, [change])
    layer.watch()
    layer.hold()
    return layer, module.Hook()


def test_a_method_is_wrapped_and_restored(monkeypatch):
    layer, hook = layer_over(monkeypatch, attach=lambda self, module: module)
    assert hook.attach(1) == ("ours", 1)
    layer.release()
    assert hook.attach(1) == 1


def test_a_method_that_has_changed_raises_only_when_it_is_called(monkeypatch):
    layer, hook = layer_over(monkeypatch, attach=lambda self, layer: layer)
    with pytest.raises(qrepack.QRepackError, match=r"accelerate \d.*Hook.attach.*\(module\)"):
        hook.attach(1)
    layer.release()


def test_a_method_that_is_gone_is_left_out(monkeypatch):
    layer, hook = layer_over(monkeypatch)
    assert not hasattr(hook, "attach")
    layer.release()


def is_installed(module):
    package = module.rpartition(".")[0]
    return (not package or is_installed(package)) and find_spec(module) is not None


@pytest.mark.parametrize("change", [*table.ALWAYS, *table.UNDER_PATCH], ids=lambda change: change.target)
def test_every_change_finds_its_target(change):
    module, _, path = change.target.partition(":")
    if "QuantoQuantize." in path and not IS_VERSION_5:
        pytest.skip("version 4 splits no tensors, and lacks this class")
    if change.wrapper is table.diffusers.false_for_weights and not IS_VERSION_5:
        pytest.skip("the pinned diffusers moves every tensor whole")
    if path == "BaseTuner.merge_and_unload" and not IS_VERSION_5:
        pytest.skip("the pinned PEFT has this method in each tuner")
    if not is_installed(module) and not IS_VERSION_5:
        pytest.skip("the pinned libraries lack this module")
    target = attrgetter(path)(import_module(module))
    assert set(change.needs.split()) - {"self"} <= inspect.signature(target).parameters.keys()


def test_unpatch_restores_every_attribute():
    names = [change.target.partition(":")[0] for change in [*table.ALWAYS, *table.UNDER_PATCH]]
    modules = [import_module(name) for name in names if is_installed(name)]
    modules += [module for name, module in sys.modules.items() if name.startswith("optimum.quanto")]
    inside = [value for module in modules for value in vars(module).values()]
    owners = [*modules, *(value for value in inside if isinstance(value, type))]

    def attributes():
        found = {(id(owner), name): value for owner in owners for name, value in vars(owner).items()}
        return found | {id(value): value.__code__ for value in inside if isinstance(value, FunctionType)}

    with qrepack.patch():  # What stays for good is installed by the first patch too.
        pass
    before = attributes()
    with qrepack.patch():
        during = attributes()
    after = attributes()
    assert sum(before.get(key) is not value for key, value in during.items()) > 40
    assert after.keys() == before.keys()
    assert all(after[key] is value for key, value in before.items())
