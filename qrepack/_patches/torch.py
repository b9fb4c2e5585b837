"""What is added to torch's `load_state_dict` and to its optimizers. It does nothing without a quantized weight."""

from collections.abc import Callable
from typing import Any

from torch import nn
from torch.optim import Optimizer

from .._errors import CheckpointError, QRepackError
from .._model.state_dict_forms import suit_entries_to
from .._tensor.cell import CANNOT_BE_TRAINED, cell_of
from .fsdp import is_shard


def load_either_form(
    original: Callable[..., None],
    module: nn.Module,
    state_dict: dict[str, Any],
    prefix: str,
    local_metadata: object,
    strict: bool,
    missing_keys: list[str],
    unexpected_keys: list[str],
    error_msgs: list[str],
) -> None:
    try:
        suit_entries_to(module, state_dict, prefix)
    except CheckpointError as error:
        error_msgs.append(str(error))  # torch raises for these, whatever `strict` is.
    original(module, state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs)


def refuse_quantized_steps(optimizer: Optimizer, *_: object) -> None:
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if (cell_of(parameter) or is_shard(parameter)) and parameter.grad is not None:
                raise QRepackError(CANNOT_BE_TRAINED)
