"""Turns transformers' `Conv1D` and its fused experts into Linear layers, and back.

Note [Unfolded layers]
A quantized weight has a scale for each output, and the matmuls want a row for each. So a `Conv1D` becomes a Linear with
the transposed weight, and a stack of experts becomes a list with a Linear for each, under the stack's name:
`experts.down_proj` gives `experts.down_proj.0.weight` and so on. From there on they move, offload and save like any
other layer. The module that holds the stacks keeps its class, its activation and its biases.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from .._libraries import transformers_layers
from .._libraries.peft import adapted_part
from .._libraries.transformers import HAS_VALUES

# accelerate and torch.compile put these on an instance, and they would go on calling the old class's `forward`.
_WRAPPING = ("forward", "_old_forward", "_hf_hook", "_compiled_call_impl")


class TransposedLinear(nn.Linear):
    """The Linear that stands for a `Conv1D`. Its weight is that layer's, transposed."""


class Expert(nn.Linear):
    """One matrix of a stack of experts."""

    def __init__(self, weight: nn.Parameter) -> None:
        nn.Module.__init__(self)
        (self.out_features, self.in_features), self.weight = weight.shape, weight
        self.register_parameter("bias", None)


class ExpertList(nn.ModuleList):
    """The layers that stand for one stack. It has the stack's `shape`, and `torch.bmm` takes it in its place."""

    is_hidden = False  # While this is set, a walk over the model's modules passes the list by, as it would the stack.

    def __init__(self, experts: Iterable[nn.Module], shape: torch.Size) -> None:
        super().__init__(experts)
        self.shape, self.is_dispatched = shape, False

    def named_modules(self, *args: Any, **options: Any) -> Iterator[tuple[str, nn.Module]]:
        return iter(()) if self.is_hidden else super().named_modules(*args, **options)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if self.is_dispatched:  # A pickle may be opened in a process that has not loaded such a model.
            transformers_layers.register_experts_function(run_experts)

    @classmethod
    def __torch_function__(cls, function: object, types: object, args: Sequence[Any], kwargs: object = None) -> Any:
        return _eagerly(_multiply_batches, *args) if function is torch.bmm and not kwargs else NotImplemented


class Stack(NamedTuple):
    """A module's attribute with a matrix for each expert, be it a tensor or an `ExpertList`."""

    module: nn.Module
    name: str

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(getattr(self.module, self.name).shape)

    @property
    def is_transposed(self) -> bool:
        return transformers_layers.has_transposed_stacks(self.module)

    @property
    def is_unfolded(self) -> bool:
        return self.name in self.module._modules

    @property
    def layer_shape(self) -> tuple[int, ...]:
        """The shape of one expert's weight, as a Linear has it."""
        return self.shape[:0:-1] if self.is_transposed else self.shape[1:]

    def expert_keys(self, key: str) -> list[str]:
        return [f"{key}.{number}.weight" for number in range(self.shape[0])]


def stacks_in(modules: Mapping[str, nn.Module]) -> dict[str, Stack]:
    """Find the stacks of experts, by their keys."""
    return {
        f"{path}.{name}".lstrip("."): Stack(module, name)
        for path, module in modules.items()
        for name in transformers_layers.stacks_of(module)
    }


def _eagerly(function: Callable[..., Tensor], *args: object) -> Tensor:
    """Run a function outside any compiled graph. Its shapes follow the routing, and would recompile at every step."""
    return (torch.compiler.disable(function) if torch.compiler.is_dynamo_compiling() else function)(*args)


def _multiply_batches(batches: Tensor, experts: ExpertList) -> Tensor:
    """Llama 4 gives each expert every token, as zeros unless it was sent there. Those rows are skipped."""
    ids, tokens = batches.detach().any(-1).nonzero(as_tuple=True)
    products = _multiply(experts, batches[ids, tokens], _counts(ids, len(experts)), is_transposed=True)
    return products.new_zeros(*batches.shape[:2], experts.shape[2]).index_put((ids, tokens), products)


def _counts(ids: Tensor, experts: int) -> dict[int, int]:
    """Count the rows of each expert that has any. Ids past the last expert stand for none."""
    return {expert: count for expert, count in enumerate(ids.bincount()[:experts].tolist()) if count}


def _multiply(stack: ExpertList | Tensor, rows: Tensor, counts: dict[int, int], is_transposed: bool) -> Tensor:
    """Multiply each expert's run of rows by its matrix. A stack that was excluded is still a float tensor."""
    if not counts:
        return rows.new_zeros(0, stack.shape[2 if is_transposed else 1])
    runs = zip(counts, rows.split(list(counts.values())), strict=True)
    if isinstance(stack, Tensor):
        return torch.cat([functional.linear(run, stack[n].T if is_transposed else stack[n]) for n, run in runs])
    layers: Any = stack._modules
    return torch.cat([layers[str(number)](run) for number, run in runs])


def run_experts(module: nn.Module, *args: Tensor, **kwargs: Tensor) -> Tensor:
    """The experts' implementation that qrepack gives transformers. The models name its three arguments differently."""
    named = sorted(kwargs.items(), key=lambda item: (item[0] != "hidden_states", item[1].is_floating_point()))
    return _eagerly(_run_experts, module, *args, *(value for _, value in named))


def _run_experts(module: Any, hidden: Tensor, choices: Tensor, shares: Tensor) -> Tensor:
    """Sort the tokens by their experts, so that each expert runs once and everything else runs on all rows together."""
    (tokens, per_token), has_gate = choices.shape, hasattr(module, "gate_up_proj")
    if shares.shape != choices.shape:  # Some routers of version 5.0 give a share for every expert.
        shares = shares.gather(1, choices)
    ids, order = choices.flatten().sort(stable=True)
    counts = _counts(ids, module.down_proj.shape[0])
    ids, order = ids[: sum(counts.values())], order[: sum(counts.values())]

    def project(name: str, rows: Tensor) -> Tensor:
        products = _multiply(getattr(module, name), rows, counts, module.is_transposed)
        return products + getattr(module, f"{name}_bias")[ids] if module.has_bias else products

    rows = project("gate_up_proj" if has_gate else "up_proj", hidden[order // per_token])
    rows = project("down_proj", module._apply_gate(rows) if has_gate else module.act_fn(rows))
    if getattr(module, "has_post_expert_norm", False):
        rows = module._apply_post_expert_norm(rows, ids)
    rows = rows * shares.flatten()[order, None]
    # Adding by index would sum in another order on each run of a GPU.
    in_place = rows.new_zeros(tokens * per_token, rows.shape[1]).index_copy(0, order, rows)
    return in_place.view(tokens, per_token, rows.shape[1]).sum(1).to(hidden.dtype)


def _weightless(like: Tensor, shape: Sequence[int]) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape, dtype=like.dtype, device="meta"), like.requires_grad)


def _as_class(module: nn.Module, cls: type[nn.Module], weight: nn.Parameter) -> Any:
    successor = object.__new__(cls)
    vars(successor).update({name: value for name, value in vars(module).items() if name not in _WRAPPING})
    successor._parameters, successor._buffers = module._parameters | {"weight": weight}, dict(module._buffers)
    return successor


def linear_for(conv1d: Any) -> nn.Module:
    """Return the Linear for a `Conv1D`, with its bias and its hooks. Its weight is on `meta`."""
    linear: nn.Module = _as_class(conv1d, TransposedLinear, _weightless(conv1d.weight, conv1d.weight.shape[::-1]))
    vars(linear).update(in_features=conv1d.weight.shape[0], out_features=conv1d.weight.shape[1])
    return linear


def conv1d_for(linear: TransposedLinear) -> nn.Module:
    weight = nn.Parameter(linear.weight.detach().T.contiguous(), linear.weight.requires_grad)
    conv1d: nn.Module = _as_class(linear, transformers_layers.conv1d_class(), weight)
    del conv1d.in_features, conv1d.out_features
    return conv1d


def orient_adapters(parent: nn.Module) -> None:
    """Tell an adapter which way round its layer's weight is now. A merge would otherwise add the transposed change."""
    if adapted_part(parent) == "base_layer":
        base: Any = parent.base_layer
        if isinstance(base, TransposedLinear) or transformers_layers.is_conv1d(base):
            for part in (part for part in parent.modules() if "fan_in_fan_out" in vars(part)):
                vars(part)["fan_in_fan_out"] = not isinstance(base, TransposedLinear)


def experts_for(module: nn.Module, name: str) -> list[nn.Module]:
    """Return a layer for each matrix of a float stack. Their weights are on `meta`."""
    count, *shape = (stack := getattr(module, name)).shape
    shape = shape[::-1] if transformers_layers.has_transposed_stacks(module) else shape
    return [Expert(_weightless(stack, shape)) for _ in range(count)]


def unfolded_shapes(model: nn.Module) -> dict[str, torch.Size]:
    """Give the key and the shape that each `Conv1D` and each expert of a float model has once it is a Linear."""
    shapes: dict[str, Any] = {}
    for path, module in model.named_modules():
        if transformers_layers.is_conv1d(module):
            shapes[f"{path}.weight"] = linear_for(module).weight.shape
        for name in transformers_layers.stacks_of(module):
            shapes |= {f"{path}.{name}.{n}.weight": e.weight.shape for n, e in enumerate(experts_for(module, name))}
    return shapes


def as_linear_weight(module: nn.Module, matrix: Tensor) -> Tensor:
    """Turn one matrix of one of the module's stacks into the weight of a Linear."""
    return (matrix.T if transformers_layers.has_transposed_stacks(module) else matrix).contiguous()


def unfold_stack(module: nn.Module, name: str, experts: Iterable[nn.Module]) -> None:
    stack = ExpertList(experts, getattr(module, name).shape).train(module.training)
    stack.is_dispatched = transformers_layers.use_experts_function(module, run_experts)
    module._modules[name] = stack
    del module._parameters[name]
    vars(module)[HAS_VALUES] = True  # The library would draw values for a stack that is no tensor any more.


def lists_in(module: nn.Module) -> dict[str, ExpertList]:
    return {name: child for name, child in module._modules.items() if isinstance(child, ExpertList)}


def disguise_lists(module: nn.Module) -> None:
    """Have a walk over the model find a stack on `meta` in place of each of the module's lists."""
    for name, experts in lists_in(module).items():
        experts.is_hidden = True
        module._parameters[name] = nn.Parameter(torch.empty(experts.shape, device="meta"), requires_grad=False)


def reveal_lists(module: nn.Module) -> None:
    for name, experts in lists_in(module).items():
        experts.is_hidden = False
        module._parameters.pop(name, None)


def folded_state(model: nn.Module, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Give a dequantized state dict the keys and shapes of the float model. One that has them already is kept."""
    folded, modules = dict(state), dict(model.named_modules())
    transposed = {f"{path}.weight": m for path, m in modules.items() if isinstance(m, TransposedLinear)}
    keys = [key for key in transposed if key in state]
    # A square weight does not show which way round it is, so it follows the others.
    if all(state[key].shape == transposed[key].weight.shape for key in keys):
        folded |= {key: state[key].T.contiguous() for key in keys}
    for path, module in modules.items():
        for name, experts in lists_in(module).items():
            keys = [f"{path}.{name}.{number}.weight" for number in range(len(experts))]
            if all(key in state for key in keys):
                folded[f"{path}.{name}"] = torch.stack([as_linear_weight(module, folded.pop(key)) for key in keys])
    return folded


def fold_stacks(module: nn.Module) -> None:
    """Make a float stack again of each list whose experts are all float."""
    lists = lists_in(module)
    for name, experts in lists.items():
        if all(type(expert) is Expert for expert in experts):
            weights: list[Any] = [expert.weight for expert in experts]
            stack = torch.stack([as_linear_weight(module, weight.detach()) for weight in weights])
            module._parameters[name] = nn.Parameter(stack, weights[0].requires_grad)
            del module._modules[name]
    if lists and lists.keys().isdisjoint(module._modules):
        transformers_layers.use_own_experts_function(module)


for _pickled in (TransposedLinear, Expert, ExpertList):
    _pickled.__module__ = "qrepack.pickles"
