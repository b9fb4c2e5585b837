import torch
from torch import Tensor


def rebind(tensor: Tensor, value: Tensor) -> None:
    """`tensor.data = value`, also between devices for which torch refuses that. `value` is used up."""
    with torch._C.DisableTorchFunctionSubclass():
        if torch._has_compatible_shallow_copy_type(tensor, value):
            Tensor.data.__set__(tensor, value)  # type: ignore[attr-defined]
            return
        value.requires_grad_(tensor.requires_grad)
        torch._C._swap_tensor_impl(tensor, value)
        vars(value).update(vars(tensor))  # A graph that holds the old tensor now sees it under this object.
