"""Translates a checkpoint's names into the model's, across wrappers on either side and transformers' renamings."""

from collections.abc import Callable, Collection, Mapping
from functools import cached_property
from typing import TypeVar

from torch import nn

from .. import _libraries
from .._errors import CheckpointError
from .._formats.quanto_keys import ACTIVATION_SCALES, tensor_key
from .._libraries.classes import refuse_old_library
from .._libraries.transformers_keys import Rearrangement
from .._libraries.wrappers import bare_name, is_wrappers_part, leading_wrappers, unwrapped, wrapped_part
from .inventory import modules_in
from .unfolding import Stack, stacks_in

_Value = TypeVar("_Value")
_UNREGISTERED = ("_extra_state", *ACTIVATION_SCALES)


class Names:
    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self.modules = modules_in(model)
        refuse_old_library(type(unwrapped(model)))

    def of_keys(self, keys: Collection[str]) -> Callable[[str], str]:
        """Choose the translation under which most of these keys have a place, and none if that is as good as any.

        Leading wrappers are judged on all keys together: one alone cannot tell a submodule named `module` from one.
        """
        best: Callable[[str], str] = str
        best_count = sum(map(self._has_place, keys))
        for prefix in leading_wrappers(keys) if best_count < len(keys) else ():

            def translate(key: str, prefix: str = prefix) -> str:
                return self.translate(key.removeprefix(prefix))

            if (count := sum(map(self._has_place, set(map(translate, keys))))) > best_count:
                best, best_count = translate, count
        return best

    def of_map(self, quantizations: Mapping[str, _Value]) -> dict[str, _Value]:
        translate = self.of_keys([_as_key(name) for name in quantizations])
        origins = renamed(quantizations, lambda name: _as_name(translate(_as_key(name))))
        return {name: quantizations[origin] for name, origin in origins.items()}

    def rearrangement(self, keys: Collection[str]) -> Rearrangement:
        """Ask the model's library what it would do to these keys."""
        inner = unwrapped(self._model)

        def bare_place_of(key: str) -> str | None:
            place = self.place_of(key)
            return place and bare_name(place, self._model)

        found = _libraries.transformers_keys.rearrangement(inner, keys, bare_place_of)
        found.renames.update(_libraries.diffusers.renames(inner, keys))
        return found

    def inside_wrappers(self, key: str) -> str:
        return self._walk(key)

    def place_of(self, key: str) -> str | None:
        """Find a key's place, with or without the prefix that a model with a head gives its base model."""
        prefix = _libraries.transformers_keys.base_prefix(self._model)
        candidates = dict.fromkeys((key, prefix + key, key.removeprefix(prefix)))
        return next(filter(self._has_place, map(self._walk, candidates)), None)

    def _has_place(self, key: str) -> bool:
        path, _, name = tensor_key(key).rpartition(".")
        module = self.modules.get(path)
        if module is None:  # A stack of experts is unfolded only during the load.
            stack, _, number = path.rpartition(".")
            return number.isdigit() and stack in self.stacks
        if key in self.stacks:
            return True
        if name in _UNREGISTERED:
            return not (wrapped_part(module) or _libraries.peft.adapted_part(module))
        return name in module._parameters or name in module._buffers

    def translate(self, key: str) -> str:
        """Give the model's name for a key that has no leading wrappers."""
        walked = self._walk(key)
        if self._has_place(walked):
            return walked
        renamed_key = key
        for renaming in self._renamings:
            renamed_key, _ = renaming(renamed_key)
        return self.place_of(renamed_key) or self.place_of(key) or walked

    def _walk(self, key: str) -> str:
        """Follow a key down the model for as long as it names modules. Load hooks may make sense of the rest."""
        module, path, parts = self._model, [], key.split(".")[::-1]
        is_in_adapter = False
        while parts:
            part = parts[-1]
            if (step := wrapped_part(module)) is not None:
                pass
            elif part in module._parameters or part in module._buffers:
                break
            elif module._modules.get(part) is not None:
                step = parts.pop()
                is_in_adapter |= _libraries.peft.adapted_part(module) not in (None, step)
            elif len(parts) > 1 and is_wrappers_part(part):
                parts.pop()
                continue
            elif is_in_adapter and isinstance(module, nn.ModuleDict) and len(module) == 1 and len(parts) == 1:
                step = next(iter(module))  # PEFT saves an adapter without its name.
            elif (step := _libraries.peft.adapted_part(module)) is None:
                break
            path.append(step)
            module = module.get_submodule(step)
        return ".".join(path + parts[::-1])

    @cached_property
    def stacks(self) -> dict[str, Stack]:
        return stacks_in(self.modules)

    @cached_property
    def _renamings(self) -> list[Callable[[str], tuple[str, object]]]:
        return _libraries.transformers_keys.renamings(self._model)


def renamed(names: Collection[str], translate: Callable[[str], str]) -> dict[str, str]:
    """Return the old names by their new ones."""
    origins: dict[str, str] = {}
    for name in names:
        if (other := origins.setdefault(translate(name), name)) != name:
            raise CheckpointError(
                f"{other!r} and {name!r} both stand for {translate(name)!r} in this model. Remove one of them."
            )
    return origins


def renamed_metadata(metadata: Mapping[str, _Value], translate: Callable[[str], str]) -> dict[str, _Value]:
    """Translate the modules' names. Where a wrapper and the module inside get one name, the inner one's entry wins."""
    return {_as_name(translate(_as_key(name))): metadata[name] for name in sorted(metadata, key=len)}


def _as_key(module_name: str) -> str:
    return f"{module_name}.weight" if module_name else "weight"


def _as_name(key: str) -> str:
    return key.rpartition(".")[0]
