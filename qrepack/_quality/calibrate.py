"""`calibrate`."""

import math
import sys
from collections import Counter
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn
from tqdm import tqdm

from .. import _libraries
from .._errors import QRepackError
from .._formats.compressed_tensors import CompressedTensorsFormat
from .._libraries.wrappers import bare_name, module_inside
from .._model.choice import Choice, GivenWeights, Patterns
from .._model.recipe import LayerRecipe, Recipe, fingerprint_of, names_recipe
from .._runtime.torch_private import inference
from .._sizes import parse_size
from .._weight.guide import Guide
from .._weight.scheme import Scheme
from .allocation import Allocation, Costs, allocate, costs_of
from .holding_back import divided
from .layers import Matrix, experts_as_layers
from .samples import Sample, Samples, listed
from .statistics import Statistics, gather
from .trials import Candidate, Trials
from .units import Survey, Unit, survey

_TARGETS = ("quanto", "compressed-tensors")
_HEADER_BYTES = 120  # A file's header takes about this for each tensor, beside its name.
_TENSORS_OF_A_LAYER = 6
_FINGERPRINTS = 3


class _Method(NamedTuple):
    chooses_schemes: bool = False
    fits_grids: bool = False
    corrects_biases: bool = False

    def __str__(self) -> str:
        names = ("chosen schemes", "fitted scales", "corrected biases")
        return ", ".join(name for name, is_used in zip(names, self, strict=True) if is_used) or "plain rounding"


def calibrate(
    model: nn.Module,
    samples: Samples,
    weights: GivenWeights = "qint4",
    *,
    max_size: int | str | None = None,
    group_size: int | None = None,
    include: Patterns = None,
    exclude: Patterns = None,
    to: Literal["quanto", "compressed-tensors"] = "quanto",
) -> Recipe:
    """Run a model on samples, and return the recipe that quantizes it with the least loss. The model is not changed.

    Pass the recipe as `weights` to `from_pretrained`, `load`, `quantize` or `convert`, or `save` it for later.

    Args:
        model: A float model or a qint8 one, which may be mapped or offloaded. Sizes are counted in its dtype.
        samples: A list of inputs, each a tensor or a dict of keyword arguments, or a function that takes the model,
            runs it in any way and returns a tensor to judge it by. A quarter are held back, to try the methods on.
        weights: The narrowest qtype that a layer may get, or a dict with one for each pattern.
        max_size: The size that the quantized model must fit, such as "90MB". By default that of plain `weights`.
        group_size: The only size that groups may have. By default each layer gets its own.
        include: Shell patterns for the only layers that may be quantized. Without it, embeddings may be too.
        exclude: Shell patterns for the names of layers that stay float.
        to: "compressed-tensors" calibrates with zero-points, and with only the layers and schemes that vLLM takes.
    """
    root = module_inside(model, "calibrate takes a torch.nn.Module, such as a pipeline's `transformer`")
    if names_recipe(weights):
        raise QRepackError("calibrate makes a recipe, and takes none. Pass a qtype as `weights`, such as 'qint4'.")
    choice = Choice.checked(weights, group_size, include, exclude)
    is_for_export = _is_export(to, choice)
    limit = None if max_size is None else parse_size(max_size, "max_size")
    learned, held_back = divided(listed(samples))
    _libraries.fsdp.refuse_sharded(root, "Calibrate")

    with inference(False), torch.no_grad(), _uncompiled(), experts_as_layers(root):
        found = survey(root, choice, is_for_export=is_for_export)
        _refuse_too_small(limit, found.least_bytes, choice)
        found.matrices[0].values()  # A model without values is refused by name, before torch fails on it.
        with tqdm(total=len(learned), desc="Calibrating", unit="sample", leave=False, disable=None) as bar:
            statistics = gather(root, found.matrices, learned, bar.update)
        search = _Search(found, statistics, limit)
        divergences = search.try_methods(root, held_back)
        best = min(filter(search.fits, divergences), key=divergences.__getitem__)
        candidate = search.candidate(best)
        layers = {name: LayerRecipe(shape, None) for name, shape in found.shapes.items()}
        layers |= {bare_name(name, root): layer for matrix, layer in candidate.items() for name in matrix.layers}
        return Recipe(
            layers=layers,
            bytes=search.bytes_of(best),
            dtype=Counter(matrix.dtype for matrix in found.matrices).most_common(1)[0][0],
            max_size=limit,
            method=str(best),
            divergence=divergences[best],
            plain_divergence=divergences[_Method()],
            plain_bytes=found.plain_bytes,
            fingerprints={bare_name(name, root): values for name, values in _fingerprints(candidate).items()},
        )


def _is_export(to: str, choice: Choice) -> bool:
    if to not in _TARGETS:
        raise QRepackError(f"to is {to!r:.80}. Pass one of {list(_TARGETS)}.")
    for qtype in filter(None, choice.qtype_by_pattern.values()) if to != "quanto" else ():
        if reason := CompressedTensorsFormat.why_not_written(Scheme(qtype, has_zero_points=True)):
            raise QRepackError(f"That format cannot hold {qtype}: {reason}. Pass another qtype as `weights`.")
    return to != "quanto"


def _uncompiled() -> AbstractContextManager[object]:
    """A compiled model would be compiled again for each method."""
    return torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext()


def _refuse_too_small(limit: int | None, least: int, choice: Choice) -> None:
    if limit is not None and limit < least:
        raise QRepackError(
            f"max_size is {limit:,} bytes, and the least size with weights={choice.weights!r:.80} is {least:,} bytes "
            f"({math.ceil(least / 1e5) / 10:,.1f}MB). Pass at least that, or a narrower qtype."
        )


class _Search:
    def __init__(self, found: Survey, statistics: Mapping[Matrix, Statistics], limit: int | None) -> None:
        self._survey = found
        self._statistics = statistics
        self._limit = found.plain_bytes if limit is None else limit
        rounded: dict[Unit, Costs] = {}
        fitted: dict[Unit, Costs] = {}
        for unit in tqdm(found.units, "Weighing layers", unit="layer", leave=False, disable=None):
            rounded[unit], fitted[unit] = costs_of(unit, statistics)
        budget = self._limit - found.other_bytes - (0 if limit is None else _header_bytes(found))
        self._allocations = {False: self._allocated(rounded, budget), True: self._allocated(fitted, budget)}

    def _allocated(self, costs: dict[Unit, Costs], budget: int) -> Allocation:
        """Units that no sample has reached keep their plain option, if the others leave room for that."""
        idle = [unit for unit in costs if self._statistics.keys().isdisjoint(unit.matrices)]
        least = sum(min(unit.sizes.values()) for unit in costs)
        for unit in sorted(idle, key=lambda unit: unit.sizes[unit.plain]):
            growth = unit.sizes[unit.plain] - min(unit.sizes.values())
            if least + growth <= max(budget, least):
                costs[unit] = {unit.plain: 0.0}
                least += growth
            else:
                costs[unit] = {next(iter(unit.sizes)): 0.0}
        allocation = allocate(costs, budget)
        if any(allocation.values()):
            return allocation
        # The float model fits. A recipe that quantized nothing would give a checkpoint that is no quantized one.
        quantized = {unit: {o: cost for o, cost in costs[unit].items() if o or not unit.plain} for unit in costs}
        return allocate(quantized, budget)

    def _allocation_of(self, method: _Method) -> Allocation:
        if method.chooses_schemes:
            return self._allocations[method.fits_grids]
        return {unit: unit.plain for unit in self._survey.units}

    def bytes_of(self, method: _Method) -> int:
        return self._survey.other_bytes + sum(unit.sizes[o] for unit, o in self._allocation_of(method).items())

    def fits(self, method: _Method) -> bool:
        return self.bytes_of(method) <= self._limit

    def candidate(self, method: _Method) -> dict[Matrix, LayerRecipe]:
        return {
            matrix: LayerRecipe(matrix.shape, option, option and self._guide(matrix, matrix.scheme(option), method))
            for unit, option in self._allocation_of(method).items()
            for matrix in unit.matrices
        }

    def _guide(self, matrix: Matrix, scheme: Scheme, method: _Method) -> Guide | None:
        statistics = self._statistics.get(matrix)
        if statistics is None:
            return None
        corrects_bias = method.corrects_biases and statistics.has_bias
        importance = None
        if method.fits_grids and scheme.codes.has_offsets:
            costs = statistics.column_costs(without_means=corrects_bias)
            importance = (costs / costs.mean()).bfloat16()
        if importance is None and not corrects_bias:
            return None
        return Guide(importance, statistics.input_means if corrects_bias else None)

    def try_methods(self, model: nn.Module, samples: list[Sample]) -> dict[_Method, float]:
        """Measure the methods, the simplest first. One that changes nothing in this model is left out."""
        chosen = [_Method(True, fits, corrects) for corrects in (False, True) for fits in (False, True)]
        methods = self._distinct([_Method(), *chosen])
        total = (len(methods) + 1) * len(samples)
        with tqdm(total=total, desc="Trying methods", unit="sample", leave=False, disable=None) as bar:
            trials = Trials(model, samples, bar.update)
            divergences = {method: trials.divergence_of(self.candidate(method)) for method in methods}
            # If the estimated costs have misled the choice of schemes, the other methods may still help on their own.
            best = min(divergences, key=divergences.__getitem__)
            if best == _Method() and self.fits(best):
                others = [method._replace(chooses_schemes=False) for method in chosen]
                for method in self._distinct([*methods, *others])[len(methods) :]:
                    bar.total += len(samples)
                    divergences[method] = trials.divergence_of(self.candidate(method))
        return divergences

    def _distinct(self, methods: list[_Method]) -> list[_Method]:
        firsts: dict[tuple[object, ...], _Method] = {}
        for method in methods:
            firsts.setdefault(tuple(map(_outline, self.candidate(method).values())), method)
        return list(firsts.values())


def _outline(layer: LayerRecipe) -> tuple[object, ...]:
    guide = layer.guide or Guide()
    return layer.quantization, guide.importance is None, guide.input_means is None


def _header_bytes(found: Survey) -> int:
    """Leave room for a file's header, so that the file fits `max_size` too."""
    return sum(_TENSORS_OF_A_LAYER * (len(name) + _HEADER_BYTES) for name in found.shapes)


def _fingerprints(candidate: Candidate) -> dict[str, Tensor]:
    """Take a few layers from the inside of the model, since its first and its last may be huge."""
    matrices = [matrix for matrix, layer in candidate.items() if layer.quantization is not None]
    positions = {len(matrices) * number // (_FINGERPRINTS + 1) for number in range(1, _FINGERPRINTS + 1)}
    prints = {matrices[n].name: fingerprint_of(matrices[n].values()) for n in sorted(positions)}
    return {name: values for name, values in prints.items() if values.any()}
