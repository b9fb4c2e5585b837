"""Turns whatever the user gives as a device into the `torch.device` that tensors report."""

import torch

from .._errors import QRepackError

DeviceLike = torch.device | str | int
CPU, META = torch.device("cpu"), torch.device("meta")


_resolved: set[torch.device] = set()


def resolve_device(device: DeviceLike) -> torch.device:
    """Name the device as tensors report it: "cuda" and 0 both become cuda:0."""
    if isinstance(device, torch.device) and device in _resolved:
        return device
    try:
        _resolved.add(resolved := torch.empty(0, device=device).device)
        return resolved
    except (AssertionError, ImportError, RuntimeError, TypeError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise QRepackError(
            f"Cannot use the device {device!r}: {reason.rstrip('.')}. Pass one that this machine and this build of "
            "torch have, such as 'cpu'."
        ) from error
