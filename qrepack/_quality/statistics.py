"""Runs a model on samples, and measures how much an error in each row and column of each weight would cost.

Note [The cost of an error]
A small error `E` in a weight changes a layer's outputs by `E x`, for each input `x`. Let `g` be the gradient, at those
outputs, of a random direction in the model's own output: for logits, the log-probability of a token that is drawn from
them. The model's divergence then grows, on average, by the square of `g . E x`. Rounding errors are independent, so
that is the sum of `g[i]^2 x[j]^2 E[i, j]^2`. It is kept as one number for each row times one for each column.

The gradient is taken inside each outermost call of the model, and not from what a sample returns. So it works for a
pipeline or for `generate`, which run the model many times without gradients, and only one call's graph ever exists.

That leaves open how much each call matters to the sample's result. A denoiser's output is many times as sensitive in
its last step, which hardly changes the image, and that step alone would then decide the means and the costs. So calls
of one module with outputs of one shape count equally. Logits need no such rule, since their divergence is the result.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from .._errors import QRepackError, warn
from .._runtime.devices import CPU
from .._runtime.torch_private import inference, without_autocast
from .divergence import row_chunks
from .layers import Matrix
from .outputs import Output, judged_output
from .samples import Sample, run
from .taps import Call, tapped

_DAMPING = 0.1  # Each column gets this share of a typical one's importance, for the inputs that no sample had.
_FEW_POSITIONS = 8  # With few positions, as for a rare expert, each column gets this many typical ones more.


class Moments:
    """The weighted sums of a layer's inputs and of their squares, with a row for each group of a convolution."""

    def __init__(self) -> None:
        self.total = 0.0
        self.sums = torch.zeros((), device=CPU)
        self.squares = torch.zeros((), device=CPU)

    def add(self, call: Call, emphasis: Tensor) -> None:
        """`emphasis` has a number for each position of the output."""
        inputs = call.input.detach().float()
        self.total += float(emphasis.sum())
        self.sums = self.sums + _sums_by_column(call, inputs, emphasis).cpu()
        self.squares = self.squares + _sums_by_column(call, inputs.square(), emphasis).cpu()

    def merge(self, other: "Moments", factor: float) -> None:
        self.total += other.total * factor
        self.sums = self.sums + other.sums * factor
        self.squares = self.squares + other.squares * factor


class Statistics:
    """What the samples showed of one weight. See Note [The cost of an error]."""

    def __init__(self, matrix: Matrix) -> None:
        self.positions = 0
        self.moments = Moments()
        self.has_bias = matrix.has_own_bias  # This stays set if every product adds the bias.
        self._row_costs = torch.zeros(matrix.shape[0], device=CPU)
        self._lookup_costs = torch.zeros(math.prod(matrix.shape[1:]), device=CPU)

    def add(self, call: Call, gradient: Tensor) -> None:
        with without_autocast():
            squares = gradient.detach().float().square()
            self.has_bias &= call.bias is not None
            if call.convolution_groups is not None:
                squares = squares.movedim(-len(call.matrix.shape) + 1, -1)
            by_output = squares.reshape(-1, squares.shape[-1]).sum(0).cpu()
            self.positions += squares.shape[:-1].numel()
            if call.is_lookup:
                self._lookup_costs += by_output
            else:
                self._row_costs += by_output
                self.moments.add(call, squares.sum(-1))

    def merge(self, other: "Statistics", factor: float) -> None:
        """Add what other calls showed, with their costs multiplied by `factor`."""
        self.positions += other.positions
        self.has_bias &= other.has_bias
        self.moments.merge(other.moments, factor)
        self._row_costs += other._row_costs * factor
        self._lookup_costs += other._lookup_costs * factor

    @property
    def total_cost(self) -> float:
        return float(self._lookup_costs.sum() + self.moments.squares.sum())

    @property
    def input_means(self) -> Tensor:
        return self.moments.sums / self.moments.total

    def row_shares(self) -> Tensor:
        """Say how the cost is shared among the rows. In an embedding, other text would look up other rows."""
        lookups = float(self._lookup_costs.sum()) / self.total_cost
        products = self._row_costs / self._row_costs.sum() if self.moments.total else self._row_costs * 0
        return products * (1 - lookups) + lookups / len(products)

    def column_costs(self, *, without_means: bool = False) -> Tensor:
        """A corrected bias takes the errors that come from the inputs' means."""
        costs = self._lookup_costs
        if self.moments.total:
            squares = self.moments.squares
            if without_means:
                squares = (squares - self.moments.sums * self.input_means).maximum(squares * 1e-3)
            costs = costs + squares.mean(0)
        typical = costs.sqrt().mean().square()  # A few huge columns would dominate a plain mean.
        return costs + typical * (_DAMPING + _FEW_POSITIONS / self.positions)


def _sums_by_column(call: Call, inputs: Tensor, emphasis: Tensor) -> Tensor:
    groups = call.convolution_groups
    if groups is None:
        return emphasis.reshape(1, -1) @ inputs.reshape(-1, inputs.shape[-1])
    # Each column meets other pixels at the borders. The gradient of a kernel sums up exactly those that it meets.
    with inference(False), torch.enable_grad():
        kernel = inputs.new_zeros(groups, *call.matrix.shape[1:], requires_grad=True)
        outputs = call.operation(inputs.clone() if inputs.is_inference() else inputs, kernel, None)
        spread = emphasis.unsqueeze(-len(call.matrix.shape) + 1).expand_as(outputs)
        return torch.autograd.grad(outputs, kernel, spread)[0].flatten(1)


class _NoGradientsError(Exception):
    pass


class _Gatherer:
    def __init__(self, matrices: Iterable[Matrix]) -> None:
        self.statistics = {matrix: Statistics(matrix) for matrix in matrices}
        self._of_this_call: dict[Matrix, Statistics] = {}
        self._first_costs: dict[tuple[nn.Module, torch.Size], float] = {}
        self._generator = torch.Generator().manual_seed(0)
        self._depth = 0
        self._scope = ExitStack()
        # Every product depends on this, so its gradient passes through all of them, and through no parameter.
        self._anchor: Tensor | None = None

    def visit(self, call: Call) -> Tensor:
        output = call.operation(call.input, call.weight.detach(), call.bias)
        if self._anchor is not None and torch.is_grad_enabled():
            output = output + self._anchor
            output.register_hook(partial(self._add, call))
        return output

    def _add(self, call: Call, gradient: Tensor) -> None:
        if call.matrix not in self._of_this_call:
            self._of_this_call[call.matrix] = Statistics(call.matrix)
        self._of_this_call[call.matrix].add(call, gradient)

    def visit_without_gradients(self, call: Call) -> Tensor:
        """Take each layer's relative error for its cost."""
        output = call.operation(call.input, call.weight, call.bias)
        size = output.detach().float().square().sum().sqrt()
        if size != 0:
            self.statistics[call.matrix].add(call, size.reciprocal().expand(output.shape))
        return output

    @contextmanager
    def differentiating(self, model: nn.Module) -> Iterator[None]:
        with ExitStack() as hooks, self._scope:
            for module in model.modules():
                if isinstance(module, torch.jit.ScriptModule) or not _has_weights(module):
                    continue
                hooks.enter_context(module.register_forward_pre_hook(self._enter, prepend=True, with_kwargs=True))
                hooks.enter_context(module.register_forward_hook(self._leave, with_kwargs=True, always_call=True))
            yield

    def _enter(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        self._depth += 1
        if self._depth > 1:
            return None
        self._scope.enter_context(inference(False))
        self._scope.enter_context(torch.enable_grad())
        self._anchor = torch.zeros((), requires_grad=True, device=CPU)
        if any(isinstance(leaf, Tensor) and leaf.is_inference() for leaf in tree_leaves((args, kwargs))):
            return tree_map_only(Tensor, Tensor.clone, (args, kwargs))  # Autograd cannot save those.
        return None

    def _leave(self, module: nn.Module, args: Any, kwargs: Any, result: Any) -> Any:
        self._depth -= 1
        if self._depth:
            return None
        anchor, self._anchor = self._anchor, None
        with self._scope:
            if result is None or anchor is None:
                return None
            output = judged_output(module, kwargs, result)
            if output.rows.requires_grad and len(output.rows):
                direction = _random_direction(output, self._generator)
                torch.autograd.grad(output.rows, anchor, direction, allow_unused=True)
                self._count_call(module, output)
            return tree_map_only(Tensor, Tensor.detach, result)

    def _count_call(self, module: nn.Module, output: Output) -> None:
        found, self._of_this_call = self._of_this_call, {}
        cost = sum(statistics.total_cost for statistics in found.values())
        factor = 1.0
        if cost and not output.is_logits:
            factor = self._first_costs.setdefault((module, output.rows.shape), cost) / cost
        for matrix, statistics in found.items():
            self.statistics[matrix].merge(statistics, factor)


def _has_weights(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None


def _random_direction(output: Output, generator: torch.Generator) -> Tensor:
    """Draw a gradient whose covariance is the curvature of the divergence."""
    rows = output.rows.detach()
    _refuse_nan(output)
    if not output.is_logits:
        signs = torch.randint(2, rows.shape, generator=generator, dtype=torch.int8, device=CPU) * 2 - 1
        size = float(rows.float().square().mean().sqrt()) or 1.0
        return signs.to(rows) / size
    direction = torch.empty_like(rows)
    for chunk in row_chunks(rows):
        probabilities = rows[chunk].float().softmax(-1)
        draws = torch.rand(len(probabilities), 1, generator=generator, device=CPU).to(probabilities)
        bounds = probabilities.cumsum(-1)
        tokens = torch.searchsorted(bounds, draws * bounds[:, -1:]).clamp_(max=rows.shape[1] - 1)
        direction[chunk] = probabilities.scatter_(1, tokens, probabilities.gather(1, tokens) - 1)
    return direction


def _refuse_nan(output: Output) -> None:
    rows = output.rows.detach()
    if not rows.is_floating_point() or not rows.numel():
        return
    # A logit of minus infinity only rules a token out.
    if not math.isfinite(rows.amax() if output.is_logits else rows.abs().amax()):
        raise QRepackError(
            "The model gives NaN or infinity on a sample, so it cannot be calibrated on that. Check the samples, and "
            "run a float16 model in bfloat16 or float32."
        )


def gather(
    model: nn.Module, matrices: Sequence[Matrix], samples: Sequence[Sample], advance: Callable[[], object]
) -> Mapping[Matrix, Statistics]:
    """Return the statistics of the weights that the samples have reached."""
    try:
        statistics = _gathered(model, matrices, samples, advance, with_gradients=True)
    except (RuntimeError, _NoGradientsError) as error:
        reason = str(error).partition("\n")[0]
    else:
        return statistics
    statistics = _gathered(model, matrices, samples, advance, with_gradients=False)
    if not statistics:
        raise QRepackError(
            "The samples ran none of the model's layers. A function must run the model that it is given."
        )
    warn(f"The layers are ranked without gradients, which is less exact. The backward pass failed: {reason:.300}")
    return statistics


def _gathered(
    model: nn.Module,
    matrices: Sequence[Matrix],
    samples: Sequence[Sample],
    advance: Callable[[], object],
    *,
    with_gradients: bool,
) -> dict[Matrix, Statistics]:
    gatherer = _Gatherer(matrices)
    with ExitStack() as stack:
        if with_gradients:
            stack.enter_context(gatherer.differentiating(model))
        visit = gatherer.visit if with_gradients else gatherer.visit_without_gradients
        bypassed = stack.enter_context(tapped(matrices, visit))
        for sample in samples:
            _refuse_nan(run(model, sample))
            advance()
    reached = {m: found for m, found in gatherer.statistics.items() if found.total_cost and m not in bypassed}
    broken = [matrix.name for matrix, found in reached.items() if not math.isfinite(found.total_cost)]
    if with_gradients and (broken or not reached):
        raise _NoGradientsError(f"those of {broken[0]} are not finite." if broken else "none reaches a layer.")
    if broken:
        raise QRepackError(
            f"The inputs of {broken[0]} are NaN or infinite on a sample. Check the samples and the dtype."
        )
    return reached
