"""`quantize`, for a model that is in memory."""

from collections.abc import Hashable
from typing import TypeVar

import torch
from optimum.quanto import QTensor
from optimum.quanto.nn import QModuleMixin
from torch import Tensor, nn

from .. import _libraries
from .._errors import QRepackError
from .._libraries.transformers_layers import is_conv1d, stacks_of
from .._libraries.wrappers import module_inside
from .._runtime.devices import DeviceLike, resolve_device
from .._runtime.torch_private import inference
from .._runtime.transfer import Transfer
from .._tensor.cell import is_offloaded
from .._tensor.tensor import as_parameter, tensor_for
from .._weight.scheme import SCALE_DTYPES, Quantization, Scheme, Weights
from .freezing import quantize_onto
from .inventory import identity, places_of, restored_on_error
from .module_methods import give_methods
from .move import to_device
from .qmodules import is_qmodule, quantization_of, scheme_of, to_qmodule
from .selection import Patterns, chosen_layers, qtype_named
from .unfolding import as_linear_weight, experts_for, orient_adapters, unfold_stack

_Model = TypeVar("_Model")


def quantize(
    model: _Model,
    weights: Weights,
    *,
    include: Patterns = None,
    exclude: Patterns = None,
    device: DeviceLike | None = None,
) -> _Model:
    """Quantize, freeze and move a model in place, layer by layer, and return it. It gives quanto's bits.

    Each float weight is freed as soon as its layer is done. After an error, the layers before it stay quantized, and a
    second call goes on from there.

    Args:
        model: Its Linear and Conv2d layers, and transformers' experts and `Conv1D`, are quantized. Routers are not.
        weights: The qtype, such as "qint8", "qfloat8" or "qint4".
        include: Shell patterns, of which a layer's name must match one. Embeddings, Conv1d, Conv3d, routers and PEFT's
            adapters are quantized only if a pattern names them.
        exclude: Shell patterns for the names of layers that stay float.
        device: Where the whole model goes. By default each layer stays where it is.
    """
    root = module_inside(model, "quantize takes a torch.nn.Module, such as a pipeline's `transformer`")
    qtype = qtype_named(weights)
    target = None if device is None else resolve_device(device)
    _libraries.fsdp.refuse_sharded(root, "Quantize")
    layers: dict[str, QModuleMixin] = chosen_layers(root, include, exclude)
    _check(layers, qtype)
    places = places_of(root)
    done: dict[tuple[Hashable, Scheme], Tensor] = {}  # Layers that share a float weight share the quantized one.
    identities = {name: (identity(_values_of(name, layer)), is_conv1d(layer)) for name, layer in layers.items()}
    with inference(False), torch.no_grad():
        for name in list(layers):
            layer = layers.pop(name)  # Once it is replaced, nothing here holds its float weight.
            if stacks_of(layer):
                _quantize_stack(name, layer, qtype, target)
                continue
            with restored_on_error(layer) as undo:
                qlayer: QModuleMixin = layer
                if not _is_frozen(layer):
                    values, activations = layer.weight, is_qmodule(layer) and quantization_of(layer).activations
                    if _differs(layer, qtype):
                        qlayer = to_qmodule(layer, name, Quantization(qtype, activations or None))
                    scheme = scheme_of(qlayer)
                    assert scheme is not None
                    if (key := (identities[name], scheme)) not in done:
                        rows = values.T.contiguous() if is_conv1d(layer) else values
                        done[key] = _frozen(name, rows, scheme, target, values.requires_grad)
                    qlayer.weight = done[key]
                    give_methods([qlayer])
                for parent, child_name in places[layer]:
                    undo.callback(orient_adapters, parent)
                    undo.callback(parent._modules.__setitem__, child_name, layer)
                    parent._modules[child_name] = qlayer
                    orient_adapters(parent)
            del places[layer]
    if target is not None:
        to_device(root, target)
    return model


def _frozen(name: str, values: Tensor, scheme: Scheme, target: torch.device | None, requires_grad: bool) -> Tensor:
    weight = quantize_onto(name, values.detach(), scheme, target or values.device, Transfer())
    return as_parameter(tensor_for(weight), requires_grad)


def _quantize_stack(name: str, module: nn.Module, qtype: str, target: torch.device | None) -> None:
    """Quantize every expert of a stack, and only then put them in its place. See Note [Unfolded layers]."""
    stack_name, stack, experts = name.rpartition(".")[2], _values_of(name, module), []
    for number, layer in enumerate(experts_for(module, stack_name)):
        expert: QModuleMixin = to_qmodule(layer, f"{name}.{number}", Quantization(qtype, None))
        scheme, values = scheme_of(expert), as_linear_weight(module, stack[number])
        assert scheme is not None
        expert.weight = _frozen(expert.name, values, scheme, target, stack.requires_grad)
        experts.append(expert)
    give_methods(experts)
    with restored_on_error(module):
        unfold_stack(module, stack_name, experts)


def _values_of(name: str, layer: nn.Module) -> Tensor:
    """Return the weight of a chosen layer, or the stack that was chosen in it."""
    values: Tensor = getattr(layer, name.rpartition(".")[2] if stacks_of(layer) else "weight")
    return values


def _is_frozen(layer: nn.Module) -> bool:
    return isinstance(layer.weight, QTensor)


def _differs(layer: nn.Module, qtype: str) -> bool:
    """Tell whether a layer has to be set up for the qtype. One that quanto has set up may be calibrated."""
    return not is_qmodule(layer) or quantization_of(layer).weights != qtype


def _check(layers: dict[str, QModuleMixin], qtype: str) -> None:
    """Refuse, before anything changes, the layers that cannot be quantized."""
    if "" in layers:
        raise QRepackError("A layer cannot replace itself. Put it inside a torch.nn.Sequential, and pass that.")
    for name, layer in layers.items():
        weight = _values_of(name, layer)
        if isinstance(weight, QTensor):
            if weight.qtype.name != qtype:
                raise QRepackError(f"{name} is {weight.qtype.name} already. Exclude it, or start from the float model.")
        elif weight.is_meta or is_offloaded(weight):
            raise QRepackError(
                f"{name} is offloaded or has no values. Quantize before offloading, or while loading, with "
                f"`qrepack.load(model, source, weights={qtype!r})`."
            )
        elif type(weight) is not nn.Parameter or weight.dtype not in SCALE_DTYPES:
            raise QRepackError(
                f"The weight of {name} is a {type(weight).__name__} of {weight.dtype}, not a float Parameter. Quantize "
                "the model before it is parametrized or quantized by another library, or exclude that layer."
            )
