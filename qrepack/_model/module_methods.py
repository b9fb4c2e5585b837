"""`load_state_dict` and `freeze` for quantized modules. `patch()` gives them to all, and a load or move to its own."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from optimum.quanto.nn import QModuleMixin
from torch import Tensor, nn

from .._core.weight import Weight
from .._errors import CheckpointError, warn
from .._tensor.cell import read, why_unreadable
from .._tensor.offloaded import is_streamed
from .._tensor.stored import ACTIVATION_SCALES, WeightSpec
from .._tensor.tensor import Repackable, adopt, build, inference
from .._tensor.writes import set_data, write_values, write_weight


def freeze(module: Any) -> None:
    """quanto's, except that it keeps `requires_grad`, and leaves a frozen weight and its ties alone."""
    if not module.frozen and (weight := module.qweight) is not None:
        module.weight = nn.Parameter(weight, module.weight.requires_grad)


def load_from_state_dict(
    module: Any,
    state_dict: dict[str, Any],
    prefix: str,
    metadata: Any,
    strict: bool,
    missing_keys: list[str],
    unexpected_keys: list[str],
    errors: list[str],
) -> None:
    """torch's own, with the weight taken out once the module's hooks have seen it."""
    hidden = {}

    def take_weight(*_: Any) -> None:
        key = prefix + "weight"
        if module.weight is None and state_dict.get(key) is None:  # quanto saves None for a LayerNorm without one.
            state_dict.pop(key, None)
        elif spec := WeightSpec.of(module, "weight"):
            try:
                assign = metadata.get("assign_to_params_buffers", False)
                with inference(False), torch.no_grad():
                    if not _load_weight(module, spec, state_dict, key, assign, missing_keys):
                        return
            except CheckpointError as error:
                errors.append(str(error))
            hidden["weight"], module._parameters["weight"] = module._parameters["weight"], None

    handle = module._register_load_state_dict_pre_hook(take_weight)
    try:
        load: Any = super(QModuleMixin, module)._load_from_state_dict
        load(state_dict, prefix, metadata, strict, missing_keys, unexpected_keys, errors)
    finally:
        handle.remove()
        module._parameters.update(hidden)


def _load_weight(
    module: Any, spec: WeightSpec, state_dict: dict[str, Any], key: str, assign: bool, missing_keys: list[str]
) -> bool:
    """Returns False to leave the weight to torch."""
    old, keys = module.weight, spec.keys(key)
    adopt(old)
    if (
        not isinstance(old, Repackable)
        and why_unreadable(state_dict.get(key))
        and (key in state_dict or state_dict.keys().isdisjoint(keys))
    ):
        return False
    if not state_dict.keys().isdisjoint((key, *keys)):
        if assign and is_streamed(old):
            raise CheckpointError(f"{key} is offloaded, and cannot be assigned. Leave out assign=True.")
        if old.is_meta and not assign:
            warn(f"{key} is on the meta device, perhaps offloaded, so loading into it does nothing. Pass assign=True.")
    if key not in state_dict:
        parts = {name: state_dict.pop(name) for name in keys if name in state_dict}
        if len(parts) < len(keys):
            missing_keys += [name for name in keys if name not in parts]
            return True
        if strangers := [name for name, part in parts.items() if not isinstance(part, Tensor)]:
            raise CheckpointError(
                f"{strangers[0]}: expected a torch.Tensor, found {type(parts[strangers[0]]).__name__}."
            )
        _load_packed(module, spec.assemble(key, parts, old), assign)
        return True
    value = state_dict.pop(key)
    if not isinstance(value, Tensor) or value.shape != old.shape:
        found = list(value.shape) if isinstance(value, Tensor) else type(value).__name__
        raise CheckpointError(f"size mismatch for {key}: expected a tensor of shape {list(old.shape)}, found {found}.")
    if not why_unreadable(value):
        if not spec.describes(weight := read(value, Weight)):
            raise CheckpointError(f"{key}: expected a weight of {spec}, found {weight}.")
        _load_packed(module, weight, assign)
    elif assign:
        module.weight = nn.Parameter(torch.empty_like(old, device="meta"), old.requires_grad)
        set_data(None, module.weight, value)
    else:
        write_values(old, value, measure=False)
    return True


def _load_packed(module: Any, weight: Weight, assign: bool) -> None:
    old = module.weight
    dtype = old.dtype
    if assign or not isinstance(old, Repackable):
        module.weight = nn.Parameter(
            build(weight.to(weight.device if assign else old.device, copy=True)), old.requires_grad
        )
    elif weight.dtype == dtype:
        write_weight(old, weight)
    else:
        set_data(None, old, build(weight.to(old.device, copy=True)))
    if weight.dtype != dtype and not assign:  # The checkpoint's dtype wins, and a module runs in one.
        for name in ("bias", *ACTIVATION_SCALES):
            if (tensor := getattr(module, name, None)) is not None:
                tensor.data = tensor.data.to(weight.dtype)


class BoundWeakly:
    """A method for one module's own dict. A strong reference would keep its weights until a garbage collection.

    Users' pickles name this class, and the two methods.
    """

    def __init__(self, function: Callable[..., Any], module: nn.Module) -> None:
        self._function, self._module = function, weakref.ref(module)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._function(self._module(), *args, **kwargs)

    def __reduce__(self) -> Any:
        return BoundWeakly, (self._function, self._module())


METHODS: dict[str, Callable[..., None]] = {"freeze": freeze, "_load_from_state_dict": load_from_state_dict}


def give_methods(module: nn.Module) -> None:
    """Unless its class has its own. The module stays an instance of exactly quanto's class."""
    for name, function in METHODS.items():
        if getattr(type(module), name) is getattr(QModuleMixin, name):
            vars(module)[name] = BoundWeakly(function, module)
