"""Keeps the layers that diffusers' `fuse_qkv_projections` adds quantized, and out of checkpoints.

Such a layer has copies of the rows of two or three others, which stay. A model that is built from its config lacks it.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from .._errors import CheckpointError
from .._matmul.layout_choice import placed
from .._runtime.devices import CPU
from .._runtime.torch_private import inference
from .._tensor.cell import cell_of, is_offloaded, weight_of
from .._tensor.tensor import as_parameter, tensor_for
from .._tensor.views import values_of
from .._weight.rows import has_own_scales_per_row, with_height
from .._weight.scheme import Quantization
from .._weight.torch_quantize import packed, unpacked
from .._weight.weight import Weight
from .module_methods import give_methods
from .qmodules import is_qmodule, quantization_of, to_qmodule

_SOURCES = {
    "to_qkv": ("to_q", "to_k", "to_v"),
    "to_kv": ("to_k", "to_v"),
    "to_added_qkv": ("add_q_proj", "add_k_proj", "add_v_proj"),
    "to_added_kv": ("add_k_proj", "add_v_proj"),
}


def _fused_in(attention: nn.Module) -> Iterator[tuple[str, Any, list[Any]]]:
    """List the name, the layer and the sources of each fused layer that has a quantized source."""
    if "fused_projections" not in vars(attention):
        return
    for name, source_names in _SOURCES.items():
        fused = attention._modules.get(name)
        sources: list[Any] = [attention._modules.get(source) for source in source_names]
        if fused is not None and None not in sources and any(cell_of(source.weight) for source in sources):
            yield name, fused, sources


def join_codes(attention: nn.Module) -> None:
    """Replace the dense layers that diffusers has just fused. One whose sources are quantized differently stays."""
    for name, fused, sources in list(_fused_in(attention)):
        if type(fused) is not nn.Linear or not _can_be_joined(sources):
            continue
        with inference(False), torch.no_grad():
            weight = _joined(sources)
            layer: Any = to_qmodule(fused, name, Quantization.of(weight.scheme, weight.shape))
            tensor = tensor_for(placed(weight, fused.weight.device))
            layer.weight = as_parameter(tensor, sources[0].weight.requires_grad)
        give_methods([layer])
        attention._modules[name] = layer.to(layer.weight.device)


def _can_be_joined(sources: list[Any]) -> bool:
    if not all(cell_of(source.weight) for source in sources):
        return False
    if any(is_qmodule(source) and quantization_of(source).activations for source in sources):
        return False
    weights = [weight_of(source.weight) for source in sources]
    forms = {(weight.scheme, weight.dtype) for weight in weights}
    return len(forms) == 1 and all(map(has_own_scales_per_row, weights))


def _joined(sources: list[Any]) -> Weight:
    """Return a plain weight with the rows of all the sources. Their heights may differ, as with grouped queries."""
    tensors = [source.weight for source in sources]
    pieces = [weight_of(tensor).plain_on(CPU if is_offloaded(tensor) else tensor.device) for tensor in tensors]
    packing = pieces[0].packing
    codes = [unpacked(piece.data.view(torch.uint8), packing.bits, len(piece.scale)) for piece in pieces]
    data = packed(torch.cat(codes), packing.bits).view(packing.codes.dtype)
    sides = [torch.cat(alike) for alike in zip(*(piece.tensors()[1:] for piece in pieces), strict=True)]
    return with_height(pieces[0], sum(piece.shape[0] for piece in pieces)).with_tensors([data, *sides])


def fused_copies(model: nn.Module) -> list[str]:
    """Name the fused layers that a save leaves out. Raise if one is in use and has become more than a copy."""
    names = []
    for path, attention in model.named_modules():
        for name, fused, sources in _fused_in(attention):
            names.append(f"{path}.{name}" if path else name)
            if _uses_fused_layers(attention) and not _is_copy(fused, sources):
                raise CheckpointError(
                    f"{names[-1]} or a layer that it was fused from has changed since, and a checkpoint holds only "
                    "the separate layers. Call unfuse_qkv_projections() to save those as they are, and train or merge "
                    "before fusing."
                )
    return names


def _uses_fused_layers(attention: Any) -> bool:
    """diffusers' `Attention` keeps its fused layers when it is unfused, and only gets its old processor back."""
    return hasattr(attention, "unfuse_projections") or "Fused" in type(attention.processor).__name__


@torch.no_grad()
def _is_copy(fused: Any, sources: list[Any]) -> bool:
    if fused._modules:  # An adapter wraps it.
        return False
    for name in ("weight", "bias"):
        if (whole := getattr(fused, name)) is None or whole.is_meta:
            continue
        pieces = [getattr(source, name) for source in sources]
        if any(piece.is_meta for piece in pieces):
            continue
        if not torch.equal(values_of(whole).cpu(), torch.cat([values_of(piece).cpu() for piece in pieces])):
            return False
    return True
