"""Finds, in whatever a model returns, the tensor to judge it by."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor

from .._errors import QRepackError

NO_TARGET = -100  # transformers' label for a position that is not scored.


class Output(NamedTuple):
    """What a model gave for one sample, without its padding."""

    rows: Tensor
    """A row for each position, such as a token. It keeps the model's dtype, device and graph."""
    is_logits: bool
    targets: Tensor | None = None
    """For logits, the token that each row should predict, or `NO_TARGET`."""


def judged_output(model: Any, arguments: Mapping[str, Any], result: object) -> Output:
    """`arguments` are the keyword arguments of the call that gave `result`, if they are known."""
    logits = result.get("logits") if isinstance(result, Mapping) else getattr(result, "logits", None)
    values = logits if isinstance(logits, Tensor) else _first_tensor(result)
    if values is None or values.numel() == 0:
        raise QRepackError(
            f"A sample gave a {type(result).__name__} without values to judge. Pass as `samples` a function that takes "
            "the model, runs it and returns a tensor."
        )
    values = torch.atleast_1d(values)
    has_classes_last = values.ndim <= 3 and values.shape[-1] > 1
    is_logits = has_classes_last and (values is logits or _spans_vocabulary(model, values))
    rows = values.reshape(-1, values.shape[-1])
    targets = _targets(model, arguments, values) if is_logits else None
    mask = arguments.get("decoder_attention_mask" if is_encoder_decoder(model) else "attention_mask")
    if mask is None and is_encoder_decoder(model) and targets is not None:
        mask = targets != NO_TARGET
    if targets is not None:
        targets = targets.flatten().to(rows.device)
    if isinstance(mask, Tensor) and mask.shape == values.shape[:-1] and not mask.all():
        kept = mask.flatten().to(rows.device, torch.bool)
        rows = rows[kept]
        targets = None if targets is None else targets[kept]
    return Output(rows, is_logits, targets)


def is_encoder_decoder(model: Any) -> bool:
    return bool(getattr(getattr(model, "config", None), "is_encoder_decoder", False))


def _first_tensor(result: object) -> Tensor | None:
    """Find the first tensor, array or image. A loss comes first in many results, so a scalar is the last resort."""
    if isinstance(result, Tensor):
        return result
    if hasattr(result, "__array_interface__"):
        return torch.from_numpy(numpy.array(result))
    if isinstance(result, Mapping):
        result = tuple(result.values())
    if not isinstance(result, list | tuple):
        return None
    tensors = [tensor for tensor in map(_first_tensor, result) if tensor is not None]
    is_batch = isinstance(result, list) and len({tensor.shape for tensor in tensors}) == 1
    if is_batch:
        return torch.stack(tensors)
    return min(tensors, key=lambda tensor: tensor.ndim == 0, default=None)


def _spans_vocabulary(model: Any, values: Tensor) -> bool:
    head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
    return values.is_floating_point() and values.shape[-1] == getattr(head, "out_features", None)


def _targets(model: Any, arguments: Mapping[str, Any], logits: Tensor) -> Tensor | None:
    predicts_next = hasattr(model, "can_generate") and model.can_generate() and not is_encoder_decoder(model)
    tokens = arguments.get("labels")
    if tokens is None and predicts_next:
        tokens = arguments.get("input_ids")
    if not isinstance(tokens, Tensor) or tokens.is_floating_point() or tokens.shape != logits.shape[:-1]:
        return None
    if not predicts_next:
        return tokens.long()
    mask = arguments.get("attention_mask")
    if isinstance(mask, Tensor) and mask.shape == tokens.shape:
        tokens = tokens.masked_fill(mask == 0, NO_TARGET)
    return torch.nn.functional.pad(tokens[..., 1:].long(), (0, 1), value=NO_TARGET)
