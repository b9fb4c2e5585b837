"""Turns a module into quanto's quantized counterpart, without creating a weight."""

from collections import OrderedDict
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from optimum.quanto import AbsmaxOptimizer, MaxOptimizer, qtypes
from optimum.quanto.nn import QConv2d, QLayerNorm, QLinear, QModuleMixin
from optimum.quanto.nn.qmodule import _QMODULE_TABLE
from torch import nn

from .. import _libraries
from .._libraries.transformers_layers import is_conv1d
from .._runtime.devices import CPU
from .._tensor.cell import cell_of
from .._weight.scheme import CODE_TYPES, Quantization, Scheme
from .subclasses import ON_REQUEST, adds_forward, quantized_class
from .unfolding import Expert, TransposedLinear, conv1d_for, linear_for, orient_adapters

_QUANTIZATION_ATTRIBUTES = "weight_qtype weight_group_size activation_qtype optimizer _quantize_hooks"
REMOVED_HOOKS = "unquantized_activations"  # Checkpoints list them under this name, in the module's metadata.
_FIRST_QTYPE = "first_qtype"  # A module whose qtype has changed keeps the name of its first one here.
_FIRST_GROUP_SIZE = "first_group_size"
CALIBRATED = "is_calibrated"  # A module has this attribute if a recipe has fitted its grids or corrected its bias.
OWN_METHODS = ("freeze", "_load_from_state_dict")  # qrepack binds these to each quantized module.
_QUANTOS_OWN = {nn.Conv2d: QConv2d, nn.LayerNorm: QLayerNorm, nn.Linear: QLinear}


def is_qmodule(module: nn.Module) -> bool:
    return isinstance(module, QModuleMixin)


def has_quantizable_weight(module: nn.Module) -> bool:
    """A parametrized weight, as under `weight_norm`, is computed for each call, and has nothing to be replaced."""
    return counterpart_of(module) not in (None, QLayerNorm) and "weight" in module._parameters


def is_known_to_quanto(module: nn.Module) -> bool:
    """Tell whether quanto alone would build this quantized module rightly from the float one."""
    return not isinstance(module, (*ON_REQUEST, Expert, TransposedLinear)) and not adds_forward(type(module))


def has_default_quantizer(module: QModuleMixin) -> bool:
    """Tell whether a module finds its scales and codes as quanto does by default, which qrepack's kernels repeat."""
    default = MaxOptimizer if CODE_TYPES[module.weight_qtype.name].has_offsets else AbsmaxOptimizer
    return type(module.optimizer) is default and type(module).qweight is QModuleMixin.qweight


def removed_hooks(module: QModuleMixin) -> list[str]:
    """Name the activations, "input" or "output", that a module no longer quantizes, as after `Calibration`."""
    hooks = vars(module).get("_quantize_hooks", {})
    return [name for name, hook in hooks.items() if hook.id not in {*module._forward_hooks, *module._forward_pre_hooks}]


def remove_hooks(module: nn.Module, names: object) -> None:
    for name, hook in vars(module).get("_quantize_hooks", {}).items():
        if isinstance(names, list) and name in names:
            hook.remove()


def saves_like_quanto(module: nn.Module) -> bool:
    return type(module)._save_to_state_dict is QModuleMixin._save_to_state_dict


def scheme_of(module: QModuleMixin) -> Scheme | None:
    """Return what a module expects of its weight, or None if it does not quantize it."""
    if not is_qmodule(module) or module.weight_qtype is None:
        return None
    # Only 8-bit weights record the activations' qtype.
    activations = None if CODE_TYPES[module.weight_qtype.name].is_packed else module.activation_qtype
    return Scheme(module.weight_qtype.name, module.weight_group_size, activations and activations.name)


def quantization_of(module: QModuleMixin) -> Quantization:
    """Return the module's map entry. Its frozen weight decides, since that may have been replaced."""
    activations = module.activation_qtype and module.activation_qtype.name
    weight = module.weight
    if cell := cell_of(weight):
        return Quantization.of(cell.weight.scheme, cell.weight.shape, activations)
    qtype = getattr(weight, "qtype", module.weight_qtype)
    if qtype is None or weight is None:
        return Quantization(qtype and qtype.name, activations)
    scheme = Scheme(qtype.name, getattr(weight, "_group_size", module.weight_group_size))
    return Quantization.of(scheme, weight.shape, activations)


def take_groups_of_weight(module: nn.Module) -> None:
    """Update a module that was given a frozen weight, whose scales decide its groups."""
    if is_qmodule(module) and (cell := cell_of(module._parameters.get("weight"))):
        vars(module)["weight_group_size"] = cell.weight.group_size


def counterpart_of(module: nn.Module) -> Any:
    """Return the quantized class that is registered with quanto for a module, as if mmgp had not been imported."""
    for cls, registered in _QMODULE_TABLE.items():
        if isinstance(module, cls):
            counterpart = _QUANTOS_OWN.get(cls) if _libraries.mmgp.is_its_class(registered) else registered
            if counterpart is not None:
                return counterpart
    return None


def to_qmodule(module: nn.Module, name: str, quantization: Quantization) -> nn.Module | None:
    """Return the quantized module, which still holds the float weight, or None if there is no counterpart.

    The module hands its state over. That keeps its hooks and its own code, and is many times faster than quanto's way.
    """
    if is_conv1d(module) and quantization.weights is not None:
        module = linear_for(module)  # The caller gives it the transposed weight. See Note [Unfolded layers].
    counterpart = counterpart_of(module) or next((q for cls, q in ON_REQUEST.items() if isinstance(module, cls)), None)
    if counterpart is QLayerNorm and quantization.activations is None:
        return module
    if counterpart is None:
        return None
    # A `forward` that accelerate or torch.compile put on the instance would go on calling the float class's.
    is_wrapped = not is_qmodule(module) and not vars(module).keys().isdisjoint({"forward", "_compiled_call_impl"})
    is_known = counterpart in (*_QUANTOS_OWN.values(), *ON_REQUEST.values())
    if is_known and (not is_wrapped or type(module) not in _QUANTOS_OWN):
        cls: type = type(module)
        qmodule = module if is_qmodule(module) else _successor(module, quantized_class(cls, counterpart))
        _configure(qmodule, quantization)
    else:
        qmodule = counterpart.from_module(module, weights=quantization.weights, activations=quantization.activations)
        if qmodule is None:
            return None
        if quantization.group_size is not None:
            vars(qmodule)["weight_group_size"] = quantization.group_size_in(qmodule.weight.shape)
    vars(qmodule)["name"] = name
    return qmodule


def with_own_code(module: nn.Module, qmodule: QModuleMixin) -> nn.Module:
    """Give the code of a subclass back to the module that quanto or a `QuantoConfig` has put in its place."""
    if type(module) in _QUANTOS_OWN or is_qmodule(module) or type(qmodule) not in _QUANTOS_OWN.values():
        return qmodule  # type: ignore[no-any-return]
    cls: type = type(module)
    counterpart: type = type(qmodule)
    successor = _successor(module, quantized_class(cls, counterpart))
    # quanto empties the old module next, so the two must not share their tables.
    successor._parameters = module._parameters | {name: qmodule._parameters[name] for name in ("weight", "bias")}
    successor._buffers = module._buffers | qmodule._buffers
    _configure(successor, quantization_of(qmodule))
    vars(successor).update({name: value for name, value in vars(qmodule).items() if name not in vars(successor)})
    vars(successor)["optimizer"] = qmodule.optimizer
    return successor


def set_weight_qtype(module: QModuleMixin, qtype: str, group_size: int | None = None) -> None:
    """Update a module whose weight has been replaced by one of another qtype."""
    first = Quantization.of(Scheme(module.weight_qtype.name, module.weight_group_size), module.weight.shape)
    vars(module).setdefault(_FIRST_QTYPE, first.weights)
    vars(module).setdefault(_FIRST_GROUP_SIZE, first.group_size)
    optimizer = MaxOptimizer() if CODE_TYPES[qtype].has_offsets else AbsmaxOptimizer()
    vars(module).update(weight_qtype=qtypes[qtype], weight_group_size=group_size, optimizer=optimizer)


def first_quantization_of(module: QModuleMixin) -> Quantization:
    """Return the map entry that a module had before a merge or `widen` changed its qtype."""
    current = quantization_of(module)
    if _FIRST_QTYPE not in vars(module):
        return current
    return current._replace(weights=vars(module)[_FIRST_QTYPE], group_size=vars(module).get(_FIRST_GROUP_SIZE))


def to_float_module(module: QModuleMixin) -> nn.Module:
    """Return an instance of the float class for a module whose weight has been replaced by floats."""
    del module.input_scale, module.output_scale
    for hook in module._quantize_hooks.values():
        hook.remove()
    bases = (cls for cls in type(module).__mro__ if issubclass(cls, nn.Module) and not issubclass(cls, QModuleMixin))
    successor = _successor(module, next(bases))
    for name in (*_QUANTIZATION_ATTRIBUTES.split(), _FIRST_QTYPE, _FIRST_GROUP_SIZE, CALIBRATED, *OWN_METHODS):
        vars(successor).pop(name, None)
    if "_old_forward" in vars(module):  # accelerate's hook calls this.
        module._old_forward = successor._old_forward = type(successor).forward.__get__(successor)
    return conv1d_for(successor) if isinstance(successor, TransposedLinear) else successor


def replace_modules(modules: Iterable[nn.Module], replacements: Mapping[int, nn.Module]) -> None:
    """Replace children of the modules. The replacements are given by the id of what they replace."""
    for parent in modules if replacements else ():
        for name, child in [item for item in parent._modules.items() if id(item[1]) in replacements]:
            parent._modules[name] = replacements[id(child)]
            orient_adapters(parent)


def _successor(module: nn.Module, cls: type[nn.Module]) -> nn.Module:
    """Make a module of another class over the same tables, so that hooks stay valid and the float weight is freed."""
    successor: nn.Module = object.__new__(cls)
    vars(successor).update(vars(module))
    if module._load_state_dict_pre_hooks:  # These hold a weak reference to their module.
        successor._load_state_dict_pre_hooks = OrderedDict()
        for hook in module._load_state_dict_pre_hooks.values():
            wrapped: Any = hook
            successor._register_load_state_dict_pre_hook(wrapped.hook, wrapped.with_module)
    return successor


def _configure(module: QModuleMixin, quantization: Quantization) -> None:
    for hook in vars(module).get("_quantize_hooks", {}).values():
        hook.remove()
    weights = None if quantization.weights is None or isinstance(module, QLayerNorm) else qtypes[quantization.weights]
    activations = None if quantization.activations is None else qtypes[quantization.activations]
    weight, hooks = module.weight, {}
    if activations is not None:
        if isinstance(module, QLinear):
            hooks["input"] = module.register_forward_pre_hook(module.quantize_input)
        hooks["output"] = module.register_forward_hook(module.quantize_output)
    is_packed = weights is not None and CODE_TYPES[weights.name].is_packed
    vars(module).update(
        weight_qtype=weights,
        weight_group_size=quantization.group_size_in(weight.shape) if is_packed else None,
        activation_qtype=activations,
        optimizer=None if weights is None else MaxOptimizer() if is_packed else AbsmaxOptimizer(),
        _quantize_hooks=hooks,
    )
    for scale in ("input_scale", "output_scale"):
        if scale not in module._buffers or module._buffers[scale].is_meta:
            module._buffers[scale] = torch.ones((), dtype=torch.float32 if weight is None else weight.dtype, device=CPU)
