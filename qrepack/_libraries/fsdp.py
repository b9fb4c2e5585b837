"""Asks whether torch's FSDP2 has sharded a model."""

from torch import nn

from .._errors import QRepackError
from .classes import is_instance_of

_REMEDIES = {
    "Save": "Save it before `fully_shard`, and from then on save its adapters, or use torch.distributed.checkpoint",
    "Offload": "Pass an offload_policy to `fully_shard` instead",
}


def refuse_sharded(model: nn.Module, verb: str, error: type[QRepackError] = QRepackError) -> None:
    """Raise if FSDP2 manages any of a model's parameters. They are distributed tensors only between its calls."""
    for module in model.modules():
        is_distributed = any(is_instance_of(value, "torch", "DTensor") for value in module._parameters.values())
        if is_distributed or is_instance_of(module, "torch", "FSDPModule"):
            remedy = _REMEDIES.get(verb, f"{verb} it before `fully_shard`")
            raise error(f"The model is sharded, so each process has only a part of its weights. {remedy}.")
