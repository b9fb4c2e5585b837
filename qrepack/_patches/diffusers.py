"""Wraps the functions of diffusers that would mistake a quantized weight. Each wrapper gets the original first."""

from collections.abc import Callable
from typing import Any

from torch import nn

from .._errors import QRepackError
from .._model.fused_projections import join_codes
from .._model.qmodules import is_qmodule
from .._tensor.cell import cell_of
from .._tensor.tensor import whole_weights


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


def cast_only_floats(original: Callable[..., None], module: nn.Module, *args: object, **options: object) -> None:
    if not is_qmodule(module):
        original(module, *args, **options)


def fuse_codes(original: Callable[..., None], attention: nn.Module, *args: object, **options: object) -> None:
    original(attention, *args, **options)
    join_codes(attention)
