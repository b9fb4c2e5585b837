"""Shares a model's divergence out among its quantized layers.

Note [A layer's cost]
While the reference runs, each quantized layer gets the input of its float twin, and so shows the error that it alone
makes. A backward pass through the reference then says how much of the final outputs' difference lies along each such
error. To first order these parts add up to the whole, and one pass gives them all. Where no gradient can be had, as
under a pipeline's `no_grad`, the layers are ranked by their own relative errors, however far each one carries.
"""

import math
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from optimum.quanto import QTensor
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from .._libraries.transformers_layers import stacks_of
from .._libraries.wrappers import bare_name
from .divergence import row_chunks
from .outputs import Output
from .samples import Sample, models_in, run
from .sizes import nbytes_of


class LayerCost(NamedTuple):
    """One quantized layer, or all the experts of one mixture layer."""

    name: str
    qtype: str
    bytes: int
    share: float


class _Twins(NamedTuple):
    original: nn.Module
    quantized: nn.Module


class LayerCosts:
    """Collects the costs over the samples. See Note [A layer's cost]."""

    def __init__(self, reference: Any, model: Any) -> None:
        self._reference = reference
        self._twins = _twins_in(reference, model)
        self.has_gradients = bool(self._twins)
        self._carried: dict[str, float] = dict.fromkeys(self._twins, 0.0)
        self._squared_errors: dict[str, float] = dict.fromkeys(self._twins, 0.0)
        self._squared_outputs: dict[str, float] = dict.fromkeys(self._twins, 0.0)

    def run_reference(self, sample: Sample, output: Output) -> Output:
        """Run the reference on a sample for which the model gave `output`, and note each layer's part."""
        if self.has_gradients:
            try:
                return self._run_with_gradients(sample, output)
            except RuntimeError:  # Some operators have no backward, and the graph may not fit in memory.
                self.has_gradients = False
        with torch.no_grad(), self._probed({}):
            return run(self._reference, sample)

    def _run_with_gradients(self, sample: Sample, output: Output) -> Output:
        probes: dict[str, Tensor] = {}
        with torch.enable_grad(), _frozen(self._reference), self._probed(probes):
            expected = run(self._reference, sample)
            rows = expected.rows
            self.has_gradients = bool(probes) and rows.requires_grad and rows.shape == output.rows.shape
            if self.has_gradients:
                difference = _difference(expected, output)
                gradients = torch.autograd.grad(rows, list(probes.values()), difference, materialize_grads=True)
                for name, gradient in zip(probes, gradients, strict=True):
                    self._carried[name] += float(gradient)
                self.has_gradients = all(map(math.isfinite, self._carried.values()))
        return expected._replace(rows=rows.detach())

    @contextmanager
    def _probed(self, probes: dict[str, Tensor]) -> Iterator[None]:
        with ExitStack() as hooks:
            for name, twins in self._twins.items():
                hook = partial(self._probe, name, probes)
                hooks.enter_context(twins.original.register_forward_hook(hook, with_kwargs=True))
            yield

    def _probe(
        self, name: str, probes: dict[str, Tensor], _: nn.Module, args: Any, kwargs: Any, expected: object
    ) -> Tensor | None:
        """Add the layer's error to its output, times a zero whose gradient is then the layer's part."""
        if not isinstance(expected, Tensor):
            return None
        with torch.no_grad():
            error = _call(self._twins[name].quantized, args, kwargs).to(expected) - expected
            self._squared_errors[name] += float(error.float().square().sum().nan_to_num(math.inf, math.inf))
            self._squared_outputs[name] += float(expected.float().square().sum())
        if not torch.is_grad_enabled():
            return None
        probe = probes.setdefault(name, torch.zeros((), device=expected.device, requires_grad=True))
        if error.itemsize > 2:  # It is kept until the backward pass, and a sum over so many values needs few digits.
            error = error.bfloat16()
        return expected + probe * error.nan_to_num_()

    def ranked(self) -> list[LayerCost]:
        """List the layers that ran, the costliest first."""
        ran = {name: total for name, total in self._squared_outputs.items() if total > 0}
        if self.has_gradients:
            costs = {name: max(self._carried[name], 0) for name in ran}
        else:
            costs = {name: self._squared_errors[name] / total for name, total in ran.items()}
        if math.inf in costs.values():  # The layers that give no numbers take all the blame.
            costs = {name: float(cost == math.inf) for name, cost in costs.items()}
        total = sum(costs.values()) or 1
        layers = []
        for name in sorted(costs, key=lambda name: -costs[name]):
            layer = self._twins[name].quantized
            qtypes = Counter(weight.qtype.name for weight in _quantized_weights(layer))
            layers.append(LayerCost(name, "+".join(qtypes), nbytes_of([layer]), costs[name] / total))
        return layers


def _quantized_weights(module: nn.Module, *, recurse: bool = True) -> list[Any]:
    return [weight for weight in module.parameters(recurse) if isinstance(weight, QTensor)]


def _twins_in(reference: Any, model: Any) -> dict[str, _Twins]:
    originals = _modules_by_name(reference)
    twins = {}
    experts: set[nn.Module] = set()
    for name, module in _modules_by_name(model).items():
        # A float mixture has no layer for each expert, so the module that holds them all is compared.
        has_experts = bool(stacks_of(module))
        is_quantized = module not in experts and _quantized_weights(module, recurse=has_experts)
        if is_quantized and originals.get(name, module) is not module:
            twins[name] = _Twins(originals[name], module)
        if has_experts:
            experts.update(module.modules())
    return twins


def _modules_by_name(model: Any) -> dict[str, nn.Module]:
    """A wrapper or an adapter has the same bare name as the module inside, which comes later and wins."""
    return {
        f"{component}.{bare_name(name, root)}".strip("."): module
        for component, root in models_in(model).items()
        for name, module in root.named_modules()
    }


def _call(layer: nn.Module, args: Any, kwargs: Any) -> Tensor:
    """Run a quantized layer on its twin's input, which may have another device and dtype."""
    weight = _quantized_weights(layer)[0]

    def place(tensor: Tensor) -> Tensor:
        device = None if weight.is_meta else weight.device
        return tensor.to(device=device, dtype=weight.dtype if tensor.is_floating_point() else None)

    args, kwargs = tree_map_only(Tensor, place, (args, kwargs))
    result: Tensor = layer(*args, **kwargs)
    return result.dequantize() if isinstance(result, QTensor) else result


@contextmanager
def _frozen(model: Any) -> Iterator[None]:
    """Keep autograd from saving each layer's input, which only the weights' gradients need."""
    trained = [weight for root in models_in(model).values() for weight in root.parameters() if weight.requires_grad]
    try:
        for weight in trained:
            weight.requires_grad_(False)
        yield
    finally:
        for weight in trained:
            weight.requires_grad_(True)


@torch.no_grad()
def _difference(reference: Output, output: Output) -> Tensor:
    """Return the divergence's gradient by the model's output, up to a constant factor."""
    difference = torch.empty_like(reference.rows)
    for chunk in row_chunks(difference):
        expected = reference.rows[chunk].float()
        actual = output.rows[chunk].to(expected)
        difference[chunk] = actual.softmax(-1) - expected.softmax(-1) if reference.is_logits else actual - expected
    return difference
