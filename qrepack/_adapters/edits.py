"""Finds out what an adapter does to each of a model's tensors, without any of their values.

Note [Edits]
PEFT and diffusers know every adapter's keys, scaling and arithmetic, but they need a model. They get a hollow copy,
whose tensors take no memory, and load the adapter into it. Each adapted layer then becomes an edit: a function that
puts one weight's values under that layer, has PEFT merge, and takes the result out again.
"""

from collections.abc import Callable, Iterator
from copy import deepcopy
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .. import _libraries
from .._errors import CheckpointError, abridged
from .._libraries.peft import adapted_part
from .._libraries.wrappers import bare_name, unwrapped
from .._model.inventory import modules_in, slots_in
from .._model.qmodules import is_qmodule
from .._runtime.devices import CPU
from .additions import Addition, split
from .lora_files import Lora, loader_for, read_lora
from .outline import depends_on_first_values
from .restoring import fill, inject, read_adapter, require_peft

_NAME = "merged"
_GIVEN = "_qrepack_given"  # A hollow module keeps the whole tensors that the adapter's file has for it under this name.
_NEVER_CHANGE_BIAS = ("lora_A", "hada_w1_a", "lokr_w1")


class Edit(NamedTuple):
    """A change to some tensors of one module. `apply` takes their values by name, and may reuse their memory."""

    path: str
    names: tuple[str, ...]
    apply: Callable[[dict[str, Tensor]], dict[str, Tensor]]


def edits_of(addition: Addition, model: nn.Module) -> list[Edit]:
    """List what an adapter changes, in order, under the model's names without wrappers."""
    require_peft(addition.source)
    if any(is_qmodule(module) or adapted_part(module) for module in model.modules()):
        raise CheckpointError("merge needs a model without quantized layers or adapters. Build a new one, on `meta`.")
    hollow = _hollow_copy(unwrapped(model))
    # The libraries draw an adapter's first values, which the file then replaces.
    with torch.random.fork_rng(devices=[]), torch.device(CPU):
        if addition.lora is None and (folder := addition.peft_folder()) is not None:
            config, state = read_adapter(folder, hollow)
            _refuse_unmergeable(config, addition)
            try:
                tuner = inject(hollow, config, _NAME)
            except (TypeError, ValueError) as error:
                raise _misfit(addition, error) from error
            fill(tuner, state, _NAME, addition.source, strict=True)
        else:
            _load_lora(hollow, addition)
    edits = list(_edits_in(hollow, addition))
    if not edits:
        raise CheckpointError(f"{addition.source} changes no layer of the model. Is it an adapter for this model?")
    return edits


def _refuse_unmergeable(config: Any, addition: Addition) -> None:
    if depends_on_first_values(config):
        raise CheckpointError(
            f"{addition.source} was started from its base's values, as in PiSSA, and is no plain update. Load it with "
            "peft.PeftModel.from_pretrained, and call merge_and_unload."
        )
    if getattr(config, "layer_replication", None):
        raise CheckpointError(f"{addition.source} repeats or reorders the layers of its base. Load it unmerged.")


def _misfit(addition: Addition, error: Exception) -> CheckpointError:
    return CheckpointError(f"{addition.source} does not fit the model ({error!s:.300}). Is it meant for this model?")


def _hollow_copy(model: nn.Module) -> nn.Module:
    copies: dict[int, Any] = {}
    for slot in slots_in(modules_in(model)):
        copies.setdefault(id(slot.tensor), _hollow(slot.tensor))
    hollow = deepcopy(model, copies)
    for module in hollow.modules():
        module._register_load_state_dict_pre_hook(_keep_given, with_module=True)
    return hollow


def _hollow(tensor: Tensor) -> Tensor:
    """Adapters take the dtype of their base, and float32 rounds none. On `meta`, they would lose their values."""
    dtype = torch.float32 if tensor.is_floating_point() else tensor.dtype
    zeros = torch.zeros((), dtype=dtype, device=CPU).expand(tensor.shape)
    return nn.Parameter(zeros, requires_grad=False) if isinstance(tensor, nn.Parameter) else zeros


def _keep_given(module: nn.Module, state: dict[str, Tensor], prefix: str, *_: object) -> None:
    """Set aside the tensors that replace the base's own, such as trained biases or a saved head."""
    for name in (*module._parameters, *module._buffers):
        if prefix + name in state:
            vars(module).setdefault(_GIVEN, {})[name] = state.pop(prefix + name)


def _load_lora(hollow: Any, addition: Addition) -> None:
    component, lora = _own_part(hollow, addition)
    own = {f"{component}.{slot.key}": slot for slot in slots_in(modules_in(hollow))}
    for key in lora.tensors.keys() & own.keys():  # Some of FLUX's LoRAs replace norms.
        vars(own[key].module).setdefault(_GIVEN, {})[own[key].name] = lora.tensors[key]
    tensors = {key: value for key, value in lora.tensors.items() if key not in own}
    layers = {f"{component}.{path}" for path in modules_in(hollow)}
    options = {"prefix": component, "adapter_name": _NAME, "network_alphas": lora.alphas, "metadata": lora.metadata}
    try:
        if _libraries.diffusers.is_model(hollow):
            hollow.load_lora_adapter(dict(tensors), **options)
        else:
            from diffusers.loaders import StableDiffusionLoraLoaderMixin

            StableDiffusionLoraLoaderMixin.load_lora_into_text_encoder(dict(tensors), text_encoder=hollow, **options)
    except (AttributeError, IndexError, KeyError, RuntimeError, ValueError) as error:
        raise _misfit(addition, error) from error
    # diffusers only logs a key that it cannot place, and renames keys on the way. So the values are counted instead.
    loaded = [parameter for name, parameter in hollow.named_parameters() if f".{_NAME}" in name]
    given = [tensor for tensor in tensors.values() if tensor.numel() > 1]
    if _count(loaded, least_rank=2) != _count(given, least_rank=2) or _count(loaded) < _count(given):
        strangers = [key for key in tensors if key.partition(".lora")[0].partition(".lokr")[0] not in layers]
        problem = f"has keys that find no layer: {abridged(strangers)}" if strangers else "does not fill its layers"
        raise CheckpointError(f"{addition.source} {problem}. Is it meant for this model?")


def _count(tensors: Any, least_rank: int = 1) -> int:
    return sum(tensor.numel() for tensor in tensors if tensor.ndim >= least_rank)


def _own_part(model: Any, addition: Addition) -> tuple[str, Lora]:
    """Return the name that the LoRA has for the model, and its tensors."""
    lora = addition.lora
    if lora is None:
        if not hasattr(model, "load_lora_adapter"):
            raise CheckpointError(
                f"{addition.source} has no adapter_config.json, and diffusers loads no LoRA file into a "
                f"{type(model).__name__}. Pass PEFT's folder, or merge the file into the whole pipeline."
            )
        lora = read_lora(addition.source, loader_for(type(model)), modules_in(model).__contains__, model.config)
    parts = split(lora, "transformer")
    if len(parts) != 1 or (addition.lora is None and next(iter(parts)).startswith("text_encoder")):
        raise CheckpointError(
            f"{addition.source} has keys for {list(parts)}, and those of a text encoder find no layer in a "
            f"{type(model).__name__}. Merge it into the whole pipeline."
        )
    return next(iter(parts.items()))


def _edits_in(hollow: nn.Module, addition: Addition) -> Iterator[Edit]:
    modules: dict[str, Any] = dict(hollow.named_modules(remove_duplicate=False))
    for path, module in modules.items():
        given = vars(module).get(_GIVEN)
        if given and ".ln_tuning_layers." not in path:  # Those belong to their layer's edit.
            owner = bare_name(path, hollow).replace(f".modules_to_save.{_NAME}", "")
            for name, values in given.items():
                yield Edit(owner, (name,), partial(_replace, values, addition))
    for path, layer in modules.items():
        if adapted_part(layer) == "base_layer":
            yield _edit_of_layer(bare_name(path, hollow), layer, addition)


def _replace(new: Tensor, addition: Addition, values: dict[str, Tensor]) -> dict[str, Tensor]:
    ((name, old),) = values.items()
    if new.shape != old.shape:
        raise CheckpointError(
            f"{addition.source} has a {name} of shape {list(new.shape)} for one of {list(old.shape)}. Resize the base "
            "as in training, save it, and merge into that."
        )
    return {name: old.float().lerp(new.float(), addition.strength).to(old.dtype)}


def _edit_of_layer(path: str, layer: Any, addition: Addition) -> Edit:
    """A plain LoRA is scaled as diffusers scales it. With any other, the strength is the share of the whole change."""
    base = layer.get_base_layer()
    strength = addition.strength
    if hasattr(layer, "ln_tuning_layers"):  # It merges by swapping in its own copy of the layer.
        given = vars(layer.ln_tuning_layers[_NAME]).get(_GIVEN, {})
        return Edit(path, tuple(given), partial(_replace_all, given, addition))
    if isinstance(base, nn.MultiheadAttention):
        raise CheckpointError(f"{addition.source} adapts the MultiheadAttention {path}. Merge it with PEFT instead.")
    names = [getattr(layer, "parameter_name", "weight")]
    has_own_bias = vars(layer).get("lora_bias", {}).get(_NAME)
    keeps_bias = not has_own_bias and any(hasattr(layer, part) for part in _NEVER_CHANGE_BIAS)
    if base._parameters.get("bias") is not None and not keeps_bias:
        names.append("bias")
    if hasattr(layer, "lora_A") and _NAME not in layer.lora_variant:
        layer.scaling[_NAME] *= strength
        strength = 1.0
    return Edit(path, tuple(names), partial(_merge, layer, strength, addition))


def _replace_all(given: dict[str, Tensor], addition: Addition, values: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: _replace(given[name], addition, {name: old})[name] for name, old in values.items()}


def _merge(layer: Any, strength: float, addition: Addition, values: dict[str, Tensor]) -> dict[str, Tensor]:
    base = layer.get_base_layer()
    hollow = dict(base._parameters)
    state = dict(vars(layer))
    for name, tensor in values.items():
        base._parameters[name] = nn.Parameter(tensor if strength == 1 else tensor.clone(), requires_grad=False)
    try:
        layer.merged_adapters = []
        with torch.no_grad():
            layer.merge(adapter_names=[_NAME])
        merged = {name: base._parameters[name].detach().to(tensor.dtype) for name, tensor in values.items()}
    except (NotImplementedError, RuntimeError, ValueError) as error:
        raise CheckpointError(f"PEFT cannot merge {addition.source} ({error!s:.300}). Load it unmerged.") from error
    finally:  # Some methods keep a copy of the weight, for unmerging.
        base._parameters.update(hollow)
        vars(layer).update(state)
    if strength == 1:
        return merged
    return {name: old.float().lerp(merged[name].float(), strength).to(old.dtype) for name, old in values.items()}
