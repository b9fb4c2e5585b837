"""Gives a tensor other contents, and keeps its identity. `value` is used up."""

import torch
from torch import Tensor


def rebind(tensor: Tensor, value: Tensor) -> None:
    """`tensor.data = value`, also between devices for which torch refuses that."""
    with torch._C.DisableTorchFunctionSubclass():
        if torch._has_compatible_shallow_copy_type(tensor, value):
            Tensor.data.__set__(tensor, value)  # type: ignore[attr-defined]
            return
        value.requires_grad_(tensor.requires_grad)
        torch._C._swap_tensor_impl(tensor, value)
        vars(value).update(vars(tensor))  # A graph that holds the old tensor now sees it under this object.


def become(tensor: Tensor, value: Tensor, own_attributes: tuple[str, ...] = ()) -> None:
    """Also its class. `own_attributes` are those that belong to its old class."""
    value.requires_grad_(tensor.requires_grad)
    torch._C._swap_tensor_impl(tensor, value)
    tensor.__class__, value.__class__ = type(value), type(tensor)
    kept = {name: attribute for name, attribute in vars(tensor).items() if name not in own_attributes}
    tensor.__dict__, value.__dict__ = kept | vars(value), vars(tensor)
