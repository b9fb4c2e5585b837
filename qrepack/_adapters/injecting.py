"""Keeps a model's outputs when a new adapter rewrites its base, as PiSSA and OLoRA do."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from torch import nn

from .._model.qmodules import is_qmodule, quantization_of, set_weight_qtype
from .._tensor.cell import keeping_updates, weight_of, why_unreadable
from .._tensor.tensor import adopt, replace_weight
from .merging import warn_of_growth


@contextmanager
def keeping_rewritten_bases(model: nn.Module) -> Iterator[None]:
    """Round whatever the block writes into the model's quantized weights to qint8. See Note [Keeping an update].

    Most adapters write nothing, and they pay for no dequantized copy.
    """
    layers = [layer for layer in model.modules() if is_qmodule(layer) and not why_unreadable(layer.weight)]
    for layer in layers:
        adopt(layer.weight)
    qtypes = {layer: weight_of(layer.weight).qtype for layer in layers}
    try:
        with keeping_updates():
            yield
    finally:
        widened = [layer for layer in layers if _has_changed(layer, qtypes[layer])]
        for layer in widened:
            activations = quantization_of(layer).activations
            replace_weight(layer.weight, replace(weight_of(layer.weight), activation_qtype=activations))
            set_weight_qtype(layer, "qint8")
    for qtype in {qtypes[layer] for layer in widened}:
        warn_of_growth(qtype, "This initialisation", "To keep the size, use one that leaves the base as it is.")


def _has_changed(layer: nn.Module, qtype: str) -> bool:
    weight = layer._parameters.get("weight")
    return not why_unreadable(weight) and weight_of(weight).qtype != qtype
