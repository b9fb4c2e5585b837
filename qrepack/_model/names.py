"""Translates a checkpoint's names into the model's, across wrappers on either side and transformers' renamings."""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cached_property
from typing import TypeVar

from torch import Tensor, nn

from .. import _libraries
from .._errors import CheckpointError
from .._formats.quanto_keys import ACTIVATION_SCALES, frozen_weights_in, is_part, tensor_key
from .._libraries.classes import refuse_old_library
from .._libraries.transformers_keys import Rearrangement
from .._libraries.transformers_layers import routers_in, stacks_of
from .._libraries.wrappers import bare_name, is_wrappers_part, leading_wrappers, unwrapped, wrapped_part
from .._weight.scheme import Quantization
from .inventory import modules_in
from .qmodules import has_quantizable_weight
from .version_4_experts import Version4Experts

_Value = TypeVar("_Value")
_UNREGISTERED = ("_extra_state", *ACTIVATION_SCALES)


class Names:
    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._modules = modules_in(model)
        self._version_4: Version4Experts | None = None
        refuse_old_library(type(unwrapped(model)))

    def of_keys(self, keys: Collection[str]) -> Callable[[str], str]:
        """Choose the translation under which most of these keys have a place, and none if that is as good as any.

        Leading wrappers are judged on all keys together: one alone cannot tell a submodule named `module` from one.
        """
        best: Callable[[str], str] = str
        best_count = sum(map(self._has_place, keys))
        for prefix in leading_wrappers(keys) if best_count < len(keys) else ():

            def translate(key: str, prefix: str = prefix) -> str:
                return self._translate(key.removeprefix(prefix))

            if (count := sum(map(self._has_place, set(map(translate, keys))))) > best_count:
                best, best_count = translate, count
        return best

    def of_map(self, quantizations: Mapping[str, _Value]) -> dict[str, _Value]:
        """Translate a map. It loses the modules that `rearrangement` has found to be fused into others."""
        if self._version_4 is not None:
            quantizations = {name: v for name, v in quantizations.items() if name not in self._version_4.old_modules}
        translate = self.of_keys([_as_key(name) for name in quantizations])
        origins = renamed(quantizations, lambda name: _as_name(translate(_as_key(name))))
        return {name: quantizations[origin] for name, origin in origins.items()}

    def rearrangement(self, keys: Collection[str], is_float: bool, outline: Callable[[str], Tensor]) -> Rearrangement:
        """Ask the model's library. A quantized checkpoint may have the model's own keys, which must stay."""
        inner, asked, frozen = unwrapped(self._model), keys, set[str]()
        if not is_float:
            frozen = {key for key in frozen_weights_in(keys) if not self._place_of(key)} if self._stacks else frozen
            asked = [key for key in keys if not is_part(key) and "_scale" not in key and not self._place_of(key)]

        def bare_place_of(key: str) -> str | None:
            return (place := self._place_of(key)) and bare_name(place, self._model)

        found = _libraries.transformers_keys.rearrangement(inner, [*asked, *frozen], bare_place_of)
        found.renames.update(_libraries.diffusers.renames(inner, asked))
        if frozen:
            self._add_version_4_experts(found, keys, frozen, outline)
        return found

    def _add_version_4_experts(
        self, found: Rearrangement, keys: Collection[str], frozen: set[str], outline: Callable[[str], Tensor]
    ) -> None:
        self._version_4 = experts = Version4Experts(found, keys, outline)
        for derivation in [derivation for derivation in found.derivations if not frozen.isdisjoint(derivation.inputs)]:
            found.derivations.remove(derivation)
            if derivation.rows_by_expert and (shape := self._stacks.get(self._walk(derivation.target))):
                experts.add_stack(derivation.target, derivation.rows_by_expert, shape)
        routers = routers_in(self._modules)
        for key in frozen_weights_in(keys):
            if key.removesuffix(".weight") not in experts.old_modules:
                module = self._modules.get((place := self._translate(key)).removesuffix(".weight"))
                if module is not None and module in routers and not has_quantizable_weight(module):
                    experts.add_router(bare_name(place, self._model), key, module.get_parameter("weight").shape)

    def implied_entries(self) -> dict[str, Quantization]:
        """Return the map's entries for the experts that `rearrangement` builds from quantized layers."""
        entries = {} if self._version_4 is None else self._version_4.new_entries
        return {self._walk(name): entry for name, entry in entries.items()}

    def inside_wrappers(self, key: str) -> str:
        return self._walk(key)

    def _place_of(self, key: str) -> str | None:
        """Find a key's place, with or without the prefix that a model with a head gives its base model."""
        prefix = _libraries.transformers_keys.base_prefix(self._model)
        candidates = dict.fromkeys((key, prefix + key, key.removeprefix(prefix)))
        return next(filter(self._has_place, map(self._walk, candidates)), None)

    def _has_place(self, key: str) -> bool:
        path, _, name = tensor_key(key).rpartition(".")
        module = self._modules.get(path)
        if module is None:  # A stack of experts is unfolded only during the load.
            stack, _, number = path.rpartition(".")
            return number.isdigit() and stack in self._stacks
        if key in self._stacks:
            return True
        if name in _UNREGISTERED:
            return not (wrapped_part(module) or _libraries.peft.adapted_part(module))
        return name in module._parameters or name in module._buffers

    def _translate(self, key: str) -> str:
        walked = self._walk(key)
        if self._has_place(walked):
            return walked
        renamed_key = key
        for renaming in self._renamings:
            renamed_key, _ = renaming(renamed_key)
        return self._place_of(renamed_key) or self._place_of(key) or walked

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
    def _stacks(self) -> dict[str, Sequence[int]]:
        """The shape of each stack of experts, by its key."""
        modules = self._modules.items()
        return {f"{path}.{name}".lstrip("."): getattr(m, name).shape for path, m in modules for name in stacks_of(m)}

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
