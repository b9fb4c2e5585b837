"""Tells a checkpoint's layers by their names and shapes, where no model is at hand."""

import re
from collections.abc import Mapping

import torch
from torch import nn

from .._entries.lazy import Entries, Lazy, LazyTensor, LazyWeight, is_quantized_entry
from .._errors import CheckpointError, abridged
from .._formats.floats import FloatFormat, UnscaledFloat8Format
from .._formats.gguf import GgufFormat
from .._formats.writer import is_matrix
from .._model.selection import Selection
from .job import Job

# These weights are taken for layers: the matrices of numbered blocks, except tables and norms.
_IN_A_BLOCK = re.compile(r"(^|\.)\d+\.")
_NO_LAYER = re.compile(r"emb|norm|relative_attention_bias|codebook")


def possible_layers(job: Job, entries: Entries) -> dict[str, str]:
    """Take each matrix or kernel for the weight of a layer, and name that. `chosen_among` narrows them down."""
    # These two formats store embeddings just as they store layers.
    is_blind = isinstance(job.format, UnscaledFloat8Format | GgufFormat) and job.options.include is None
    return {
        key: key.rpartition(".")[0]
        for key, entry in entries.items()
        if key.endswith(".weight") and len(entry.shape) in (2, 4) and entry.dtype.is_floating_point
        if not is_blind or _is_likely_linear(key, entry)
    }


def chosen_among(job: Job, entries: Entries, layers: Mapping[str, str]) -> Selection:
    """Apply the patterns to layers that are known only by their names."""
    selection = job.options.selection_in(_model_of(layers), {})
    if job.options.include is not None:
        return selection
    is_float = isinstance(job.format, FloatFormat)
    if is_float:
        likely = {name for key, name in layers.items() if _is_likely_linear(key, entries[key])}
    else:
        likely = {name for key, name in layers.items() if is_quantized_entry(entries[key])}
    others = sorted(selection.modules.keys() - likely - selection.named)
    if is_float and others:
        job.changes.remarks.append(f"These may be no Linear layers, and stay floats: {abridged(others)}.")
    for name in others:
        del selection.modules[name], selection.quantizations[name]
    return selection


def _model_of(layers: Mapping[str, str]) -> nn.Module:
    """Build a model with one tiny Linear for each name, so that patterns match as they do for any model."""
    model = nn.Module()
    model._modules.update({name: nn.Linear(1, 1, bias=False, device="meta") for name in layers.values()})
    return model


def refuse_wrong_guesses(job: Job, entries: Entries, *, takes_conv1d: bool) -> None:
    """Refuse what was taken for a Linear or for floats, if the tensors show that it is not."""
    path = job.checkpoint.location.path
    for key, entry in entries.items():
        if not key.endswith(".weight") or not is_matrix(entry):
            continue
        if isinstance(entry, LazyTensor) and entry.dtype in (torch.int8, torch.uint8):
            raise CheckpointError(
                f"{path} holds {key} as integers without a scale, so its values are unknown. Download or write it "
                "again, or start from the float checkpoint."
            )
        bias = entries.get(f"{key.removesuffix('weight')}bias")
        if isinstance(entry, LazyWeight) and bias is not None and entry.shape[:1] != bias.shape == entry.shape[1:]:
            remedy = "Pass the model's `config`" if takes_conv1d else "Convert it to 'quanto' instead"
            raise CheckpointError(
                f"{key} in {path} has a row for each input, as GPT-2's Conv1D has, and so is no Linear's. {remedy}."
            )


def _is_likely_linear(key: str, entry: Lazy) -> bool:
    return is_matrix(entry) and bool(_IN_A_BLOCK.search(key)) and not _NO_LAYER.search(key)
