"""Lets PEFT merge an adapter into a quantized layer, and unmerge it. See Note [Keeping an update].

PEFT's own code runs, for any of its methods, while the layer holds float32 values in place of its weight.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import replace
from typing import Any

import torch
from optimum.quanto.nn import QModuleMixin
from torch import Tensor, nn

from .. import _libraries
from .._errors import QRepackError, warn
from .._matmul.layout_choice import placed
from .._model.qmodules import is_qmodule, quantization_of, set_weight_qtype
from .._runtime.devices import CPU
from .._runtime.torch_private import inference
from .._tensor.cell import is_offloaded, weight_of, why_unreadable
from .._tensor.tensor import adopt, replace_weight, tensor_for
from .._weight.scheme import CODE_TYPES
from .._weight.updating import closest_update, exact_values
from .._weight.weight import Weight, on_host

# A merged layer of PEFT's keeps its old base under this name, so the old codes are freed with that layer. They are in a
# dict of plain values and tensors, which can be copied and pickled with it.
_OLD_BASE = "_qrepack_old_base"


def quantized_base(layer: nn.Module) -> QModuleMixin | None:
    """Return the module under one of PEFT's layers, if it has a quantized weight."""
    base: Any = layer
    while "base_layer" in base._modules:
        base = base.base_layer
    is_quantized = is_qmodule(base) and not why_unreadable(base._parameters.get("weight"))
    return base if is_quantized and base is not layer else None


def refuse_unmergeable(layer: nn.Module) -> None:
    if (base := quantized_base(layer)) is None:
        return
    name = vars(base).get("name") or "A layer"
    _libraries.fsdp.refuse_sharded(layer, "Merge")
    if base.weight.is_meta or _libraries.accelerate.offloaded_tensors(base):
        raise QRepackError(
            f"{name} is offloaded by accelerate or has no values, so nothing can be merged into it. Load the model "
            "without a device_map or sequential offloading, merge, and then offload it."
        )
    if is_offloaded(base.weight) and weight_of(base.weight).qtype != "qint8":
        raise QRepackError(
            f"{name} is offloaded as {weight_of(base.weight).qtype}, and a merge may make it qint8. Call `remove()` on "
            "the handle first, merge, and offload the model again."
        )
    if _libraries.mmgp.scales_its_output(base):
        raise QRepackError(f"mmgp's class scales the output of {name}, and so would the update. Load it with qrepack.")


def untie_adapted_layers(model: nn.Module) -> None:
    """Give a layer a weight of its own before a merge, which would also change the layers that are tied to it."""
    if not any(map(is_qmodule, model.modules())):
        return
    users = Counter(id(module._parameters.get("weight")) for module in model.modules())
    for name, layer in model.named_modules():
        # Trained tokens replace their rows in every tied layer alike.
        if _libraries.peft.adapted_part(layer) != "base_layer" or hasattr(layer, "trainable_tokens_delta"):
            continue
        base = layer.get_submodule("base_layer")
        weight = base._parameters.get("weight")
        if weight is None or users[id(weight)] < 2:
            continue
        if weight.is_meta or is_offloaded(weight):
            raise QRepackError(
                f"{name} is offloaded, and a merge must untie its weight from another layer's. Merge before "
                "offloading, or call `remove()` on the handle first."
            )
        users[id(weight)] -= 1
        with inference(False):
            base._parameters["weight"] = deepcopy(weight)


def merge(layer: Any, merge_floats: Callable[[], None]) -> None:
    if (base := quantized_base(layer)) is None:
        return merge_floats()
    refuse_unmergeable(layer)
    old, was_merged = weight_of(base.weight), layer.merged
    with _all_or_nothing(layer, base) as old_bias:
        values = _changed_by(merge_floats, base)
        if values is None:
            return None
        new = closest_update(old, values)
        old_base = vars(layer).get(_OLD_BASE) if was_merged else _copy_of_base(old, old_bias)
        is_restorable = old_base is not None and (not was_merged or old_base["merged"] == _fingerprint(old))
        _give_weight(base, new)
    vars(layer).pop(_OLD_BASE, None)
    if old_base is not None and is_restorable:
        vars(layer)[_OLD_BASE] = old_base | {"merged": _fingerprint(new)}
    remedy = "To keep the size, leave the adapter unmerged, or save it and load the float checkpoint with `merge=`."
    warn_of_growth(old.qtype, "A merge", remedy)
    return None


def unmerge(layer: Any, unmerge_floats: Callable[[], None]) -> None:
    if (base := quantized_base(layer)) is None or not layer.merged:
        return unmerge_floats()
    refuse_unmergeable(layer)
    merged, old_base = weight_of(base.weight), vars(layer).get(_OLD_BASE)
    with _all_or_nothing(layer, base):
        values = _changed_by(unmerge_floats, base)
        if old_base is not None and old_base["merged"] == _fingerprint(merged):
            _restore(base, old_base)
        elif values is not None:  # The weight was loaded or quantized after the merge, so no old codes belong to it.
            _give_weight(base, closest_update(merged, values))
    vars(layer).pop(_OLD_BASE, None)
    return None


def warn_of_growth(old_qtype: str, cause: str, remedy: str) -> None:
    """Warn in the same words for every layer, so that Python shows them once."""
    if (bits := CODE_TYPES[old_qtype].bits) < 8:
        warn(
            f"{cause} turns the {old_qtype} layers under the adapter into qint8, about {8 // bits} times their size, "
            f"because {bits} bits would lose the change. {remedy}"
        )


@contextmanager
def holding_floats(base: QModuleMixin, values: Tensor) -> Iterator[None]:
    parameter = base.weight
    base._parameters["weight"] = nn.Parameter(values, requires_grad=False)
    try:
        yield
    finally:
        base._parameters["weight"] = parameter


@contextmanager
def _all_or_nothing(layer: Any, base: QModuleMixin) -> Iterator[Tensor | None]:
    """Undo PEFT's bookkeeping and its change to the bias if the block raises. It gets a copy of the old bias."""
    bias, names = base._parameters.get("bias"), list(layer.merged_adapters)
    old_bias = None if bias is None else on_host(bias.detach()).to(CPU, copy=True)
    try:
        with inference(False), torch.no_grad():
            yield old_bias
    except BaseException:
        layer.merged_adapters = names
        _set_bias(base, old_bias)
        raise


def _changed_by(change: Callable[[], None], base: QModuleMixin) -> Tensor | None:
    """Run PEFT's code on the layer's values. Return what they become, or None if they stay the same."""
    bias = base._parameters.get("bias")
    bias_dtype = None if bias is None else bias.dtype
    before = exact_values(weight_of(base.weight))
    try:
        with holding_floats(base, before.clone()):
            change()
            values: Tensor = base.weight.detach()
    finally:
        if bias is not None and base.bias.dtype != bias_dtype:  # Some methods cast the bias to the weight's dtype.
            base.bias.data = base.bias.data.to(bias_dtype)
    return None if torch.equal(values, before) else values


def _give_weight(base: QModuleMixin, weight: Weight, is_placed: bool = False) -> None:
    """Write into the weight's cell, so that hooks, ties and offloading, which hold the Parameter, all see it."""
    adopt(base.weight)
    if weight.qtype == "qint8":
        weight = replace(weight, activation_qtype=quantization_of(base).activations)
    replace_weight(base.weight, weight if is_placed else placed(weight, base.weight.device))
    if base.weight_qtype.name != weight.qtype:
        set_weight_qtype(base, weight.qtype, weight.group_size)


def _set_bias(base: QModuleMixin, values: Tensor | None) -> None:
    if values is not None:
        base.bias.data.copy_(values.to(base.bias.device))


def _copy_of_base(weight: Weight, bias: Tensor | None) -> dict[str, Any]:
    return {"weight": tensor_for(weight.converted(weight.packing, CPU)), "bias": bias, "device": str(weight.device)}


def _restore(base: QModuleMixin, old_base: dict[str, Any]) -> None:
    """Put the old weight back. It keeps its layout, unless the model has since been cast or moved."""
    weight, device = weight_of(old_base["weight"]), base.weight.device
    if (old_base["device"], weight.dtype) == (str(device), base.weight.dtype) and weight.layout != "plain":
        _give_weight(base, weight.converted(weight.packing, device), is_placed=True)
    else:
        _give_weight(base, weight.cast(base.weight.dtype))
    _set_bias(base, old_base["bias"])


def _fingerprint(weight: Weight) -> int:
    """Tell one weight's codes from another's, on any device and with scales of any dtype."""
    codes = on_host(weight.repack("plain").data)
    return int(codes.view(torch.uint8).sum(dtype=torch.int64))
