"""`quantize`, for a model that is in memory."""

from collections.abc import Hashable, Mapping
from typing import Any, TypeVar

import torch
from optimum.quanto import QTensor
from optimum.quanto.nn import QModuleMixin
from torch import Tensor, nn

from .. import _libraries
from .._errors import QRepackError, warn
from .._libraries.transformers_layers import is_conv1d, stacks_of
from .._libraries.wrappers import bare_name, module_inside
from .._runtime.devices import DeviceLike, resolve_device
from .._runtime.torch_private import inference
from .._runtime.transfer import Transfer
from .._tensor.cell import is_offloaded, weight_of
from .._tensor.tensor import as_parameter, tensor_for
from .._weight.guide import Guide, corrected_bias, mean_output_error
from .._weight.scheme import SCALE_DTYPES, Quantization, Scheme
from .choice import Choice, GivenWeights, Patterns, recipe_in, refuse_beside_recipe
from .components import settings_by_component, usual_weights
from .freezing import quantize_guided, quantize_onto
from .inventory import identity, modules_in, places_of, restored_on_error
from .module_methods import give_methods
from .move import to_device
from .qmodules import CALIBRATED, is_qmodule, quantization_of, scheme_of, to_qmodule
from .recipe import Recipe
from .selection import chosen_layers, layers_by_recipe, selection_by_recipe
from .unfolding import as_linear_weight, experts_for, orient_adapters, stacks_in, unfold_stack

_Model = TypeVar("_Model")


def quantize(
    model: _Model,
    weights: GivenWeights | Mapping[str, GivenWeights],
    *,
    group_size: int | Mapping[str, int] | None = None,
    include: Patterns | Mapping[str, Patterns] = None,
    exclude: Patterns | Mapping[str, Patterns] = None,
    device: DeviceLike | None = None,
) -> _Model:
    """Quantize, freeze and move a model in place, layer by layer, and return it. It gives quanto's bits.

    Each float weight is freed as soon as its layer is done. After an error, the layers before it stay quantized, and a
    second call goes on from there.

    For a diffusers pipeline, `weights` applies to the denoisers and the text encoders, unless it is a dict by
    component. The patterns and `group_size` may be such dicts too.

    Args:
        model: Its Linear and Conv2d layers, and transformers' experts and `Conv1D`, are quantized. Routers are not.
            Nor is a tied head, or below 8 bits a layer outside a diffusers model's blocks, unless `include` matches it.
        weights: The qtype, such as "qint8", "qfloat8" or "qint4", or a dict with a qtype for each shell pattern. A
            layer gets that of its first match, and stays float if there is none. Or a recipe, or its path.
        group_size: How many values share a scale below 8 bits: 32, 64 or 128. By default it is quanto's choice.
        include: Shell patterns, of which a layer's name must match one. Embeddings, Conv1d, Conv3d, routers and PEFT's
            adapters are quantized only if a pattern names them.
        exclude: Shell patterns for the names of layers that stay float.
        device: Where the whole model goes. By default each layer stays where it is.
    """
    models = _libraries.diffusers.models_in(model)
    if models is None:
        _quantize_model(model, weights, group_size=group_size, include=include, exclude=exclude, device=device)
    else:
        _quantize_pipeline(models, weights, {"group_size": group_size, "include": include, "exclude": exclude}, device)
    return model


def _quantize_pipeline(
    models: dict[str, nn.Module], weights: object, options: dict[str, object], device: DeviceLike | None
) -> None:
    weights = usual_weights(weights, models, models.__getitem__)
    by_component = settings_by_component({"weights": weights, **options}, models, models, models.__getitem__)
    chosen = {
        name: {option: own[option] for option in ("weights", *options)}
        for name, own in by_component.items()
        if own["weights"] is not None
    }
    if not chosen:
        raise QRepackError(f"weights leaves nothing to quantize. Give a qtype to some of {list(models)}.")
    for name, settings in chosen.items():  # A mistake for the last model must not leave the first one quantized.
        _quantize_model(models[name], **settings, device=device, only_checks=True)
    for name, settings in chosen.items():
        _quantize_model(models[name], **settings, device=device)
    if device is not None:
        for name in models.keys() - chosen.keys():
            to_device(models[name], device)


def _quantize_model(
    model: object,
    weights: Any,
    *,
    group_size: Any,
    include: Any,
    exclude: Any,
    device: DeviceLike | None,
    only_checks: bool = False,
) -> None:
    if any(isinstance(option, dict) for option in (group_size, include, exclude)):
        raise TypeError("group_size, include and exclude are dicts only for a pipeline.")
    root = module_inside(model, "quantize takes a torch.nn.Module or a pipeline")
    recipe = recipe_in(weights)
    if recipe is not None:
        refuse_beside_recipe(group_size, include, exclude)
    choice = Choice.checked(recipe or weights, group_size, include, exclude)
    target = None if device is None else resolve_device(device)
    _libraries.fsdp.refuse_sharded(root, "Quantize")
    selection = chosen_layers(root, choice) if recipe is None else selection_by_recipe(root, recipe)
    layers: dict[str, QModuleMixin] = selection.modules
    _check(layers, selection.quantizations)
    guides = {} if recipe is None else _guides_of(root, recipe)
    places = places_of(root)
    done: dict[tuple[Hashable, Scheme], Tensor] = {}  # Layers that share a float weight share the quantized one.
    identities = {name: (identity(_values_of(name, layer)), is_conv1d(layer)) for name, layer in layers.items()}
    if only_checks:
        return
    with inference(False), torch.no_grad():
        for name in list(layers):
            layer = layers.pop(name)  # Once it is replaced, nothing here holds its float weight.
            wanted = selection.quantizations[name]
            if stacks_of(layer):
                _quantize_stack(name, layer, wanted, guides, target)
                continue
            with restored_on_error(layer) as undo:
                qlayer: QModuleMixin = layer
                if not _is_frozen(layer):
                    values = layer.weight
                    qlayer = _set_up(layer, name, wanted)
                    scheme = scheme_of(qlayer)
                    assert scheme is not None
                    if (key := (identities[name], scheme)) not in done:
                        rows = values.T.contiguous() if is_conv1d(layer) else values
                        done[key] = _frozen(name, rows, scheme, guides.get(name), target, values.requires_grad)
                        _correct_bias(qlayer, rows, done[key], guides.get(name))
                    qlayer.weight = done[key]
                    give_methods([qlayer])
                for parent, child_name in places[layer]:
                    undo.callback(orient_adapters, parent)
                    undo.callback(parent._modules.__setitem__, child_name, layer)
                    parent._modules[child_name] = qlayer
                    orient_adapters(parent)
            del places[layer]
    for name in guides:
        vars(root.get_submodule(name))[CALIBRATED] = True
    if target is not None:
        to_device(root, target)


def _guides_of(model: nn.Module, recipe: Recipe) -> dict[str, Guide]:
    """Check that the recipe was made for these weights."""
    layers = layers_by_recipe(model, recipe)
    modules = modules_in(model)
    stacks = stacks_in(modules)
    names = {bare_name(name, model): name for name in layers}

    def values_of(bare: str) -> Tensor | None:
        name = names[bare]
        if name not in modules:
            stack, _, number = name.rpartition(".")
            return as_linear_weight(stacks[stack].module, _values_of(stack, stacks[stack].module)[int(number)])
        values = _values_of(name, modules[name])
        return None if isinstance(values, QTensor) else values.T if is_conv1d(modules[name]) else values

    recipe.check_values(values_of)
    dtype = next(weight.dtype for weight in model.parameters() if weight.is_floating_point())
    if recipe.default_dtype is not None and dtype.itemsize > recipe.dtype.itemsize:
        warn(f"The recipe fits its max_size in {recipe.dtype}, and the model is in {dtype}. Cast the model first.")
    return {name: layer.guide for name, layer in layers.items() if layer.guide is not None}


def _frozen(
    name: str, values: Tensor, scheme: Scheme, guide: Guide | None, target: torch.device | None, requires_grad: bool
) -> Tensor:
    device = target or values.device
    if guide is None:
        weight = quantize_onto(name, values.detach(), scheme, device, Transfer())
    else:
        weight = quantize_guided(name, values.detach(), scheme, guide, device)
    return as_parameter(tensor_for(weight), requires_grad)


def _correct_bias(layer: QModuleMixin, values: Tensor, frozen: Tensor, guide: Guide | None) -> None:
    """The layer gets a new bias, since the old one may be mapped from a file, or be in a state dict."""
    if guide is not None and guide.input_means is not None and layer.bias is not None:
        rounded = weight_of(frozen).plain_on(values.device).dequantize()
        loss = mean_output_error(values, rounded, guide.input_means)
        layer.bias = nn.Parameter(corrected_bias(layer.bias, loss), layer.bias.requires_grad)


def _quantize_stack(
    name: str, module: nn.Module, wanted: Quantization, guides: Mapping[str, Guide], target: torch.device | None
) -> None:
    """Quantize every expert of a stack, and only then put them in its place. See Note [Unfolded layers]."""
    stack_name, stack, experts = name.rpartition(".")[2], _values_of(name, module), []
    for number, layer in enumerate(experts_for(module, stack_name)):
        expert: QModuleMixin = to_qmodule(layer, f"{name}.{number}", wanted)
        scheme, values = scheme_of(expert), as_linear_weight(module, stack[number])
        assert scheme is not None
        expert.weight = _frozen(expert.name, values, scheme, guides.get(expert.name), target, stack.requires_grad)
        experts.append(expert)
    give_methods(experts)
    with restored_on_error(module):
        unfold_stack(module, stack_name, experts)


def _values_of(name: str, layer: nn.Module) -> Tensor:
    """Return the weight of a chosen layer, or the stack that was chosen in it."""
    values: Tensor = getattr(layer, name.rpartition(".")[2] if stacks_of(layer) else "weight")
    return values


def _is_frozen(layer: nn.Module) -> bool:
    return isinstance(layer.weight, QTensor)


def _set_up(layer: nn.Module, name: str, wanted: Quantization) -> nn.Module | None:
    """A layer that quanto has set up for the qtype may be calibrated, and so stays."""
    if not is_qmodule(layer):
        return to_qmodule(layer, name, wanted)
    found = quantization_of(layer)
    if found.weights != wanted.weights:
        return to_qmodule(layer, name, wanted._replace(activations=found.activations))
    if wanted.group_size is not None:
        vars(layer)["weight_group_size"] = wanted.group_size_in(layer.get_parameter("weight").shape)
    return layer


def _refuse_other_codes(name: str, weight: QTensor, wanted: Quantization) -> None:
    remedy = "Exclude it, or start from the float model."
    if weight.qtype.name != wanted.weights:
        raise QRepackError(f"{name} is {weight.qtype.name} already. {remedy}")
    if wanted.group_size is not None and weight._group_size != wanted.group_size_in(weight.shape):
        raise QRepackError(f"{name} is {weight.qtype.name} already, in other groups than {wanted.group_size}. {remedy}")


def _check(layers: dict[str, QModuleMixin], quantizations: dict[str, Quantization]) -> None:
    """Refuse, before anything changes, the layers that cannot be quantized."""
    if "" in layers:
        raise QRepackError("A layer cannot replace itself. Put it inside a torch.nn.Sequential, and pass that.")
    for name, layer in layers.items():
        weight = _values_of(name, layer)
        if isinstance(weight, QTensor):
            _refuse_other_codes(name, weight, quantizations[name])
        elif weight.is_meta or is_offloaded(weight):
            raise QRepackError(
                f"{name} is offloaded or has no values. Quantize before offloading, or while loading, with "
                f"`qrepack.load(model, source, weights={quantizations[name].weights!r})`."
            )
        elif type(weight) is not nn.Parameter or weight.dtype not in SCALE_DTYPES:
            raise QRepackError(
                f"The weight of {name} is a {type(weight).__name__} of {weight.dtype}, not a float Parameter. Quantize "
                "the model before it is parametrized or quantized by another library, or exclude that layer."
            )
