"""Describes a model's adapters for a save, or refuses those that no load could bring back.

Note [Saved adapters]
The adapters' tensors are saved among the weights, so that `load` can fill a model that has the same adapters. A note in
the header lists their keys. `from_pretrained` loads the base without those keys, and then adds the adapters.
- One plain adapter of a transformers model comes from PEFT's own files beside the weights, which other tools read too.
- PEFT's files cannot hold several adapters, their strengths or a merge, and diffusers reads none. Beside a base that an
  initialisation has rewritten, they would make every reader rewrite it again. In these cases the note has the configs
  and the state of each layer, and the tensors come from the weights.
"""

import json
import math
import re
from typing import Any

from torch import nn

from .. import _libraries
from .._errors import CheckpointError
from .._files.stored_tensors import StoredTensors
from .._libraries.classes import is_instance_of
from .._libraries.configs import Json
from .._libraries.peft import adapted_part, bases_of_adapters
from .._libraries.wrappers import bare_name, unwrapped
from .._model.inventory import modules_in, slots_in
from .._model.qmodules import is_qmodule

_NOTE = "qrepack.adapters"
# PEFT keeps these plain values on each layer. They say which adapters act, and how strongly.
LAYER_STATE = ("_active_adapter", "_disable_adapters", "merged_adapters", "scaling")
# PEFT shares an embedding's adapter with the head if the config ties them, which it no longer does after a save with a
# quantized head. A model whose adapters were added as if it still did has this attribute.
WAS_TIED = "_qrepack_was_tied"
_REWRITING_STARTS = ("pissa", "olora", "corda", "loftq", "lora_ga", "astra")
# All that these methods know is in their layers' parameters and persistent buffers.
_SELF_CONTAINED = ("LORA", "LOHA", "LOKR", "IA3", "OFT")
# These live in PEFT's wrapper of the whole model, which `from_pretrained` does not build.
_NEED_WRAPPER = ("ADAPTION_PROMPT", "POLY", "SHADOW", "XLORA")
# These keep only what was trained, and decompose the base again in a load, where rounding can give other vectors.
_DECOMPOSE_BASE = ("ADAMSS", "FROD", "OSF", "PSOFT")
# These share tensors among their layers.
_SHARED = ("PVERA", "RANDLORA", "TINYLORA", "UNILORA", "VBLORA", "VERA")
_SAVE_APART = "Save the adapter with PEFT's save_pretrained, and the base apart"


def is_library_model(model: nn.Module) -> bool:
    return _libraries.transformers.is_model(model) or _libraries.diffusers.is_model(model)


def adapted_layers(model: nn.Module) -> dict[str, list[Any]]:
    """List PEFT's layers by the name that they have without wrappers. Nested ones share a name."""
    layers: dict[str, list[Any]] = {}
    for name, module in model.named_modules():
        if adapted_part(module):
            layers.setdefault(bare_name(name, model), []).append(module)
    return layers


def adapter_keys(model: nn.Module) -> list[str]:
    """Name the tensors that the model has only because of its adapters, as the model spells them."""
    modules = modules_in(model)
    inside = bases_of_adapters(modules)
    base_modules = set(unwrapped(model).modules())
    paths = {
        path for path, module in modules.items() if path in inside or adapted_part(module) or module not in base_modules
    }
    return [slot.key for slot in slots_in({path: modules[path] for path in sorted(paths)}) if slot.is_persistent]


def rewrites_base(start: object) -> bool:
    """Tell whether a value of `init_lora_weights` takes the adapter's first values out of the base."""
    return isinstance(start, str) and start.lower().startswith(_REWRITING_STARTS)


def depends_on_first_values(config: Any) -> bool:
    """Tell whether an adapter means nothing without what its initialisation computes from the base."""
    is_decomposed = _method_of(config) in _DECOMPOSE_BASE or getattr(config, "kasa_config", None) is not None
    return is_decomposed or rewrites_base(getattr(config, "init_lora_weights", None))


def outline_of(model: nn.Module, *, is_component: bool) -> Json | None:
    """Describe the adapters of a library's model. Without "configs", the save must write PEFT's files."""
    inner = unwrapped(model)
    wrapper = next((module for module in model.modules() if is_instance_of(module, "peft", "PeftModel")), None)
    configs = getattr(inner if wrapper is None else wrapper, "peft_config", None) or {}
    # Some of PEFT's methods put a module of their own around the library's model.
    if not any(map(is_library_model, [inner] if wrapper is None else [inner, *inner.children()])):
        return None
    for name, config in configs.items():
        _refuse_lost_method(name, config, has_wrapper=wrapper is not None)
    if not is_library_model(inner) or not configs or not (layers := adapted_layers(inner)):
        return None
    keys = adapter_keys(model)
    if quantized := [key for key in keys if is_qmodule(model.get_submodule(key.rpartition(".")[0]))]:
        raise CheckpointError(
            f"{quantized[0]} is quantized, and a load would add a float adapter. Leave the adapters out of `include`, "
            "or merge them first."
        )
    outline: Json = {"keys": sorted({bare_name(key, model) for key in keys})}
    outline["tied"] = bool(vars(inner).get(WAS_TIED) or getattr(inner.config, "tie_word_embeddings", False))
    every_layer = [layer for nested in layers.values() for layer in nested]
    # PEFT's files lack the adapter's name, by which a pipeline finds the parts of one LoRA in all its components.
    if _libraries.transformers.is_model(inner) and not is_component and _fits_pefts_files(configs, every_layer):
        return outline
    for name, config in configs.items():
        if _method_of(config) not in _SELF_CONTAINED:
            raise CheckpointError(
                f"The {_method_of(config)} adapter {name!r} can be saved with its base only as the one active and "
                f"unmerged adapter of a transformers model. {_SAVE_APART}, or merge and unload it first."
            )
    return outline | {
        "configs": {name: _fields_of(config, name, inner) for name, config in configs.items()},
        "layers": {name: [_state_of(layer) for layer in nested] for name, nested in layers.items()},
    }


def as_notes(outline: Json | None) -> dict[str, str]:
    return {} if outline is None else {_NOTE: json.dumps(outline, separators=(",", ":"), default=_as_json)}


def outline_in(files: StoredTensors | None) -> Json:
    """Read the note that a save has left, which is empty for a checkpoint without adapters."""
    for file in files.files.values() if files is not None else ():
        if _NOTE not in file.notes:
            continue
        try:
            outline = json.loads(file.notes[_NOTE])
            outline["keys"] = set(outline["keys"])
        except (ValueError, TypeError, KeyError, RecursionError) as error:
            raise CheckpointError(f"{file.path} has a damaged {_NOTE} in its header. Download it again.") from error
        return dict(outline)
    return {}


def _method_of(config: Any) -> str:
    return str(getattr(config.peft_type, "value", config.peft_type))


def _refuse_lost_method(name: str, config: Any, *, has_wrapper: bool) -> None:
    method = _method_of(config)
    if config.is_prompt_learning or method in _NEED_WRAPPER:
        raise CheckpointError(f"The {method} adapter {name!r} runs only inside a PeftModel. {_SAVE_APART}.")
    if method in _SHARED and not has_wrapper:
        raise CheckpointError(
            f"The {method} adapter {name!r} has tensors that PEFT saves only from a PeftModel. Load it with "
            "peft.PeftModel.from_pretrained, and save that."
        )
    if method in _DECOMPOSE_BASE or getattr(config, "kasa_config", None) is not None:
        reason = "is computed from the base again in each load"
    elif getattr(config, "layer_replication", None):
        reason = "repeats layers of the base, and would repeat them again in a load"
    elif method == "SHIRA" and config.mask_type != "random":
        reason = "has a mask function, which no file can hold"
    else:
        return
    raise CheckpointError(f"The {method} adapter {name!r} {reason}. {_SAVE_APART}, or merge and unload it first.")


def _fits_pefts_files(configs: dict[str, Any], layers: list[Any]) -> bool:
    if len(configs) != 1:
        return False
    ((name, config),) = configs.items()
    if rewrites_base(getattr(config, "init_lora_weights", None)):
        return False
    if any(getattr(layer, "merged", False) or layer.disable_adapters for layer in layers):
        return False
    tuners = [layer for layer in layers if adapted_part(layer) == "base_layer"]
    if any(name not in layer.active_adapters for layer in tuners):
        return False
    return _method_of(config) not in _SELF_CONTAINED or not any(_is_rescaled(layer, name, config) for layer in tuners)


def _is_rescaled(layer: Any, name: str, config: Any) -> bool:
    alphas = vars(layer).get("lora_alpha") or vars(layer).get("alpha") or {}
    if name not in alphas:
        return False
    rank = math.sqrt(layer.r[name]) if getattr(config, "use_rslora", False) else layer.r[name]
    return not math.isclose(layer.scaling[name], alphas[name] / rank)


def _fields_of(config: Any, name: str, model: nn.Module) -> Json:
    """Return a config that adds the adapter to the layers that have it now, and leaves their base as it is."""
    from peft.tuners.tuners_utils import check_target_module_exists

    fields: Json = config.to_dict()
    if rewrites_base(fields.get("init_lora_weights")):
        fields |= {"init_lora_weights": True, "base_model_name_or_path": None}
    # diffusers adds a LoRA to the layers that its file names, whatever else the config matches.
    layers = adapted_layers(model)
    adapted = {path for path, nested in layers.items() if any(_has_adapter(layer, name) for layer in nested)}
    inside = bases_of_adapters(modules_in(model))
    paths = {bare_name(path, model) for path, _ in model.named_modules() if path not in inside}
    if _libraries.diffusers.is_model(model) and adapted != {p for p in paths if check_target_module_exists(config, p)}:
        fields["target_modules"] = "|".join(map(re.escape, sorted(adapted)))
    return fields


def _has_adapter(layer: Any, name: str) -> bool:
    is_tuner = adapted_part(layer) == "base_layer"
    return is_tuner and any(name in getattr(layer, part) for part in layer.adapter_layer_names)


def _state_of(layer: nn.Module) -> Json:
    return {name: vars(layer)[name] for name in LAYER_STATE if name in vars(layer)}


def _as_json(value: Any) -> object:
    """Convert a config's sets, and the strengths that are tensors once a model is prepared for hotswapping."""
    return sorted(value) if isinstance(value, set) else value.tolist()
