import torch

from .._errors import QRepackError

DeviceLike = torch.device | str | int
CPU = torch.device("cpu")


def resolve_device(device: DeviceLike) -> torch.device:
    """The device as tensors report it: "cuda" and 0 both become cuda:0."""
    try:
        return torch.empty(0, device=device).device
    except (AssertionError, ImportError, RuntimeError, TypeError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise QRepackError(
            f"Cannot use the device {device!r}: {reason.rstrip('.')}. Pass one that this machine and this build of "
            "torch have, such as 'cpu'."
        ) from error
