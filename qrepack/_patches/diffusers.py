"""Wraps the functions of diffusers that would mistake a quantized weight. Each wrapper gets the original first."""

from collections.abc import Callable
from typing import Any

from torch import nn

from .._errors import QRepackError
from .._model.fused_projections import join_codes
from .._model.qmodules import is_qmodule
from .._tensor.cell import cell_of, why_unreadable
from .._tensor.tensor import whole_weights
from .overrides import is_patched


def with_whole_weights(original: Callable[..., object], *args: object, **options: object) -> object:
    with whole_weights():
        return original(*args, **options)


def refuse_group_on_disk(original: Callable[..., object], group: Any) -> object:
    if any(map(cell_of, group.tensor_to_key)):
        raise QRepackError(
            "Group offloading to disk cannot store quantized weights. Leave out offload_to_disk_path, or use "
            "accelerate's disk_offload, or 'disk' in the device_map of qrepack.load."
        )
    return original(group)


def false_for_weights(original: Callable[[object], bool], tensor: object) -> bool:
    """Keep a quantized weight out of group offloading's special cases, so that it is moved whole, by `to`."""
    is_ours = cell_of(tensor) or (is_patched() and not why_unreadable(tensor))
    return not is_ours and original(tensor)


def cast_only_floats(original: Callable[..., None], module: nn.Module, *args: object, **options: object) -> None:
    if not is_qmodule(module):
        original(module, *args, **options)


def fuse_codes(original: Callable[..., None], attention: nn.Module, *args: object, **options: object) -> None:
    original(attention, *args, **options)
    join_codes(attention)
