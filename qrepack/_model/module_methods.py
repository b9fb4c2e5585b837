"""`load_state_dict` and `freeze` for quantized modules. `patch()` gives them to all, and a load or move to its own."""

import copyreg
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from optimum.quanto.nn import QModuleMixin
from torch import Tensor, nn

from .. import _libraries
from .._errors import CheckpointError, warn
from .._formats.quanto_keys import ACTIVATION_SCALES, StoredParts, assembled, part_keys
from .._matmul.layout_choice import placed
from .._runtime.torch_private import inference
from .._runtime.transfer import Transfer
from .._tensor.cell import cell_of, is_offloaded, weight_of, why_unreadable
from .._tensor.tensor import adopt, as_parameter, copy_weight, tensor_for
from .._weight.scheme import SCALE_DTYPES, Scheme
from .._weight.weight import Weight
from .freezing import quantize_onto
from .qmodules import OWN_METHODS, has_default_quantizer, is_qmodule, scheme_of, take_groups_of_weight
from .unfolding import TransposedLinear


def freeze(module: QModuleMixin) -> None:
    """Freeze as quanto does, but keep `requires_grad`, and leave a frozen weight and its ties alone."""
    _libraries.fsdp.refuse_sharded(module, "Freeze")
    if module.frozen or (scheme := scheme_of(module)) is None:
        return
    values = module.weight
    with inference(False), torch.no_grad():
        if has_default_quantizer(module) and type(values) is nn.Parameter and values.dtype in SCALE_DTYPES:
            name = vars(module).get("name") or f"a {type(module).__name__}"
            weight = tensor_for(quantize_onto(name, values.detach(), scheme, values.device, Transfer()))
        else:
            weight = module.qweight
        module.weight = as_parameter(weight, values.requires_grad)


def load_from_state_dict(
    module: QModuleMixin,
    state_dict: dict[str, Any],
    prefix: str,
    metadata: Mapping[str, object],
    strict: bool,
    missing_keys: list[str],
    unexpected_keys: list[str],
    errors: list[str],
) -> None:
    """Load as torch does, with the weight taken out once the module's hooks have seen it."""
    hidden, optional, known = {}, list[str](), len(missing_keys)

    def take_weight(*_: object) -> None:
        key = prefix + "weight"
        if key in state_dict or module.weight is None:  # A float model's state dict has no scales for activations.
            optional.extend(prefix + name for name in ACTIVATION_SCALES)
        if module.weight is None and state_dict.get(key) is None:  # quanto saves None for a LayerNorm without one.
            state_dict.pop(key, None)
        elif scheme := scheme_of(module):
            try:
                assign = bool(metadata.get("assign_to_params_buffers"))
                with inference(False), torch.no_grad():
                    if not _load_weight(module, scheme, state_dict, key, assign, missing_keys):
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
    missing_keys[known:] = [key for key in missing_keys[known:] if key not in optional]


def _load_weight(
    module: QModuleMixin, scheme: Scheme, state_dict: dict[str, Any], key: str, assign: bool, missing_keys: list[str]
) -> bool:
    """Load the weight from its parts or from a whole tensor. Return False to leave it to torch."""
    old, keys = module.weight, part_keys(key, scheme.qtype)
    adopt(old)
    cell, is_whole_or_absent = cell_of(old), key in state_dict or state_dict.keys().isdisjoint(keys)
    if cell is None and why_unreadable(state_dict.get(key)) and is_whole_or_absent:
        return False
    if not state_dict.keys().isdisjoint((key, *keys)):
        if assign and is_offloaded(old):
            raise CheckpointError(f"{key} is offloaded, and cannot be assigned. Leave out assign=True.")
        if old.is_meta and not assign:
            warn(f"{key} is on the meta device, perhaps offloaded, so loading into it does nothing. Pass assign=True.")
    if key not in state_dict:
        _libraries.fsdp.refuse_sharded(module, "Load")
        parts = {name: state_dict.pop(name) for name in keys if name in state_dict}
        if len(parts) < len(keys) and not StoredParts(key, (state_dict | parts).get).absent:
            raise CheckpointError(f"{key}: expected a weight of {scheme}, found one of another qtype.")
        if len(parts) < len(keys):
            missing_keys += [name for name in keys if name not in parts]
            return True
        if strangers := [name for name, part in parts.items() if not isinstance(part, Tensor)]:
            raise CheckpointError(
                f"{strangers[0]}: expected a torch.Tensor, found {type(parts[strangers[0]]).__name__}."
            )
        _load_packed(module, assembled(key, parts, scheme, old), assign)
        return True
    value = _pop_weight(module, state_dict, key)
    if not isinstance(value, Tensor) or value.shape != old.shape:
        found = list(value.shape) if isinstance(value, Tensor) else type(value).__name__
        raise CheckpointError(f"size mismatch for {key}: expected a tensor of shape {list(old.shape)}, found {found}.")
    if not why_unreadable(value):
        if not scheme.admits((weight := weight_of(value)).scheme):
            raise CheckpointError(f"{key}: expected a weight of {scheme}, found {weight}.")
        _load_packed(module, weight, assign)
    elif assign or cell is None:
        module.weight = nn.Parameter(torch.empty_like(old, device="meta"), old.requires_grad)
        module.weight.data = value
    else:
        cell.write_values(value, measure=False)
    return True


def _pop_weight(module: nn.Module, state_dict: dict[str, Any], key: str) -> Any:
    """Take a whole weight out. Floats for a `Conv1D` come from the float model, which has them transposed."""
    value = state_dict.pop(key)
    is_float_matrix = isinstance(value, Tensor) and value.ndim == 2 and why_unreadable(value)
    return value.T.contiguous() if is_float_matrix and isinstance(module, TransposedLinear) else value


def _load_packed(module: QModuleMixin, weight: Weight, assign: bool) -> None:
    old = module.weight
    dtype = old.dtype
    if assign or not cell_of(old):
        module.weight = nn.Parameter(
            tensor_for(placed(weight, weight.device if assign else old.device, copy=True)), old.requires_grad
        )
    elif weight.dtype == dtype:
        copy_weight(old, weight)
    else:
        old.data = tensor_for(placed(weight, old.device, copy=True))
    take_groups_of_weight(module)
    if weight.dtype != dtype and not assign:  # The checkpoint's dtype wins, and a module runs in one.
        for name in ("bias", *ACTIVATION_SCALES):
            if (tensor := getattr(module, name, None)) is not None:
                tensor.data = tensor.data.to(weight.dtype)


class BoundWeakly:
    """A method for one module's own dict. A strong reference would keep its weights until a garbage collection."""

    def __init__(self, function: Callable[..., object], module: nn.Module) -> None:
        self._function, self._module = function, weakref.ref(module)

    def __call__(self, *args: object, **kwargs: object) -> Any:
        return self._function(self._module(), *args, **kwargs)

    def __reduce__(self) -> tuple[object, ...]:
        return BoundWeakly, (self._function, self._module())


def _reduce(module: nn.Module) -> Any:
    """Pickle or copy a module without its bound methods, which a shallow copy would otherwise share with it."""
    reduced: Any = module.__reduce_ex__(2)
    bound = [name for name in OWN_METHODS if isinstance(vars(module).get(name), BoundWeakly)]
    if not bound:
        return reduced
    return new_module, (type(module),), {name: value for name, value in reduced[2].items() if name not in bound}


def new_module(cls: type[nn.Module]) -> nn.Module:
    """Start a copy of a module, with methods of its own. Users' pickles name this function."""
    give_methods([module := object.__new__(cls)])
    return module


def give_methods(modules: Iterable[nn.Module]) -> None:
    """Bind these methods to each quantized module whose class has none of its own. It keeps exactly that class."""
    functions: list[Callable[..., object]] = [freeze, load_from_state_dict]
    for module in filter(is_qmodule, modules):
        for name, function in zip(OWN_METHODS, functions, strict=True):
            if getattr(type(module), name) is getattr(QModuleMixin, name):
                vars(module)[name] = BoundWeakly(function, module)
                copyreg.pickle(type(module), _reduce)


for _pickled in (new_module, BoundWeakly, freeze, load_from_state_dict):
    _pickled.__module__ = "qrepack.pickles"
