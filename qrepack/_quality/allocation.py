"""Estimates what each scheme would cost each weight, and spends a size where it lowers the cost the most."""

import heapq
import math
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from .._weight.guide import Guide
from .layers import Matrix
from .statistics import Statistics
from .units import Option, Unit

Costs = dict[Option, float]
Allocation = dict[Unit, Option]
_SAMPLED_VALUES = 1 << 15
_LEAST_ROWS = 32


def costs_of(unit: Unit, statistics: Mapping[Matrix, Statistics]) -> tuple[Costs, Costs]:
    """Return the cost of each option with plain rounding, and with fitted grids. See Note [The cost of an error]."""
    rounded = dict.fromkeys(unit.sizes, 0.0)
    fitted = dict.fromkeys(unit.sizes, 0.0)
    for matrix in filter(statistics.__contains__, unit.matrices):
        rows, shares = _sampled_rows(matrix.values(), statistics[matrix].row_shares())
        columns = statistics[matrix].column_costs().to(rows.device)
        for option in filter(None, unit.sizes):
            scheme = matrix.scheme(option)
            weight = matrix.quantized(rows, option)
            if scheme.qtype == "qint8":  # The values may come from such codes, and would then show no error.
                errors = weight.scale.float().reshape(-1, 1).square() / 12
            else:
                errors = (weight.dequantize().float() - rows).square()
            cost = float(shares @ (errors * columns).sum(1))
            rounded[option] += cost
            guide = Guide(columns)
            if guide.fits(scheme, matrix.shape):
                errors = (matrix.quantized(rows, option, guide).dequantize().float() - rows).square()
                cost = float(shares @ (errors * columns).sum(1))
            fitted[option] += cost
    return rounded, fitted


def _sampled_rows(values: Tensor, shares: Tensor) -> tuple[Tensor, Tensor]:
    """Pick rows at even steps of their likely cost, and give each the share of the rows that it stands for."""
    matrix = values.flatten(1)
    shares = shares.to(matrix.device)
    count = max(_LEAST_ROWS, _SAMPLED_VALUES // matrix.shape[1])
    if len(matrix) <= count:
        return matrix.contiguous(), shares
    spans = matrix.amax(1).float() - matrix.amin(1).float()
    likely = (shares * spans.square()).cpu().double()
    if not 0 < likely.sum() < math.inf:  # Quantizing says what is wrong with the values, if anything is.
        return matrix.contiguous(), shares
    chances = likely / likely.sum()
    steps = (torch.arange(count, dtype=torch.float64, device=chances.device) + 0.5) / count
    picks = torch.searchsorted(chances.cumsum(0), steps)
    return matrix[picks].contiguous(), shares[picks] / (chances[picks] * count).to(shares)


def allocate(costs: Mapping[Unit, Costs], budget: int) -> Allocation:
    """Start from each unit's smallest option, and take the step that gains the most for each byte, while any fits."""
    units = list(costs)
    chosen = {unit: min(costs[unit], key=lambda option: (unit.sizes[option], costs[unit][option])) for unit in units}
    spare = budget - sum(unit.sizes[option] for unit, option in chosen.items())
    queue = [step for number, unit in enumerate(units) for step in _steps(number, unit, chosen[unit], costs[unit])]
    heapq.heapify(queue)
    while queue:
        _, number, start, end = heapq.heappop(queue)
        unit = units[number]
        options = list(costs[unit])
        growth = unit.sizes[options[end]] - unit.sizes[options[start]]
        if chosen[unit] == options[start] and growth <= spare:
            chosen[unit] = options[end]
            spare -= growth
            for step in _steps(number, unit, chosen[unit], costs[unit]):
                heapq.heappush(queue, step)
    return chosen


def _steps(number: int, unit: Unit, current: Option, costs: Costs) -> Iterator[tuple[float, int, int, int]]:
    options: Sequence[Option] = list(costs)
    for end, option in enumerate(options):
        growth = unit.sizes[option] - unit.sizes[current]
        if growth > 0 and costs[option] < costs[current]:
            yield (costs[option] - costs[current]) / growth, number, options.index(current), end
