"""Reads the mixtures that quanto quantized under transformers 4 into the models of version 5.

Version 4 has a Linear for each projection of each expert, and one for the router. Version 5 joins the rows of an
expert's gate and up projections, which keeps their codes and scales. Its router is no Linear, and so gets the
dequantized weight.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from .._errors import CheckpointError
from .._formats.quanto import QuantoFormat
from .._formats.quanto_keys import ACTIVATION_SCALES, MISFIT_REMEDY, StoredParts, part_keys
from .._libraries.transformers_keys import Derivation, Rearrangement
from .._weight.parts import plain_weight, why_not_parts_of
from .._weight.rows import stacked
from .._weight.scheme import Quantization, Scheme, group_size_for
from .._weight.weight import Weight


class Version4Experts:
    """Adds to a rearrangement the steps for such weights, and notes what becomes of their entries in the map."""

    def __init__(self, found: Rearrangement, keys: Collection[str], outline: Callable[[str], Tensor]) -> None:
        self._found, self._keys, self._outline = found, set(keys), outline
        self.old_modules: set[str] = set()
        self.new_entries: dict[str, Quantization] = {}

    def add_stack(self, target: str, rows_by_expert: list[list[str]], shape: Sequence[int]) -> None:
        if len(rows_by_expert) != shape[0]:
            raise CheckpointError(
                f"{target}: expected {shape[0]} experts, found {len(rows_by_expert)}. {MISFIT_REMEDY}"
            )
        outlines_by_form: dict[object, list[Tensor]] = {}  # Work on `meta` is slow, and the experts are all alike.
        for number, weights in enumerate(rows_by_expert):
            name, piece = f"{target}.{number}", (shape[1] // len(weights), shape[2])
            inputs = {key: self._outline(key) for weight in weights for key in self._consume(weight)}
            qtype = _assembled(weights[0], inputs, piece).qtype
            convert = partial(_joined, name, weights, piece)
            if (form := tuple((tensor.shape, tensor.dtype) for tensor in inputs.values())) not in outlines_by_form:
                outlines_by_form[form] = list(convert(inputs).values())
            results = [*part_keys(f"{name}.weight", qtype), *(f"{name}.{scale}" for scale in ACTIVATION_SCALES)]
            outlines = dict(zip(results, outlines_by_form[form], strict=True))
            self._found.derivations.append(Derivation(results[0], list(inputs), convert, outlines=outlines))
            self.new_entries[name] = Quantization(qtype, None)

    def add_router(self, target: str, key: str, shape: Sequence[int]) -> None:
        def convert(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
            return {target: _assembled(key, tensors, shape).dequantize()}

        self._found.derivations.append(Derivation(target, self._consume(key), convert))

    def _consume(self, weight: str) -> list[str]:
        """List the stored keys of a weight's module, and note that the model has no such module."""
        self.old_modules.add(module := weight.removesuffix(".weight"))
        keys = [*part_keys(weight, "qint8"), *part_keys(weight, "qint4"), *(f"{module}.{s}" for s in ACTIVATION_SCALES)]
        return [key for key in dict.fromkeys(keys) if key in self._keys]


def _assembled(key: str, tensors: Mapping[str, Tensor], shape: Sequence[int]) -> Weight:
    stored = StoredParts(key, tensors.get)
    scales = [tensors.get(key.removesuffix("weight") + name) for name in ACTIVATION_SCALES]
    if any(scale is not None and not scale.is_meta and bool((scale != 1).any()) for scale in scales):
        raise CheckpointError(
            f"{key} has quantized activations, which the fused experts of transformers 5 cannot have. Load the "
            "checkpoint under transformers 4, or quantize the float model again."
        )
    for qtype in stored.qtypes:
        scheme = Scheme(qtype, group_size_for(shape[1]) if stored.is_packed else None)
        if not why_not_parts_of(scheme, shape, stored.parts):
            return plain_weight(scheme, map(tensors.__getitem__, stored.parts), torch.empty(shape, device="meta"))
    raise CheckpointError(
        f"{key}: expected a quantized weight of shape {list(shape)}. transformers 5 fuses the experts, so all of a "
        f"layer's must be quantized, or none. Load the checkpoint under transformers 4. {MISFIT_REMEDY}"
    )


def _joined(name: str, keys: list[str], shape: Sequence[int], tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return the state of the expert `name`, whose weight has the rows of these stored weights."""
    weight, *others = pieces = [_assembled(key, tensors, shape) for key in keys]
    if any((other.scheme, other.dtype) != (weight.scheme, weight.dtype) for other in others):
        raise CheckpointError(
            f"{' and '.join(keys)} are quantized differently, and transformers 5 joins them. Load the checkpoint "
            "under transformers 4, or quantize the float model again."
        )
    if others:
        parts = [torch.cat(alike) for alike in zip(*(piece.tensors() for piece in pieces), strict=True)]
        weight = stacked(weight, parts, len(pieces))
    scales = {f"{name}.{scale}": weight.scale.new_ones(()) for scale in ACTIVATION_SCALES}
    return QuantoFormat.write(f"{name}.weight", weight) | scales
