"""Adds saved adapters to a model whose base has been loaded. See Note [Saved adapters]."""

import pickle
import re
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor, nn

from .. import _libraries
from .._errors import CheckpointError, abridged, warn
from .._files.file_names import ADAPTER_CONFIG
from .._files.json_files import read_json
from .._files.stored_tensors import StoredTensors
from .._libraries.classes import tensors_in
from .._libraries.configs import Json
from .._libraries.peft import is_adapter_key
from .._libraries.wrappers import bare_name
from .._model.inventory import identity
from .._tensor.cell import cell_of
from .outline import LAYER_STATE, WAS_TIED, adapted_layers, adapter_keys, outline_in, rewrites_base

# A file must hold these parts of an adapter. Other methods compute some of theirs again, and leave them out.
_STORED_PART = re.compile(r"\.(lora_(embedding_)?[AB]|lora_magnitude_vector|(hada|lokr)_[wt]\w+|ia3_l|oft_R)\.")


class _Holder(nn.Module):
    """Stands for a `PeftModel`, through which PEFT's keys lead. A real one would change the model's methods."""

    def __init__(self, tuner: nn.Module) -> None:
        super().__init__()
        self._modules["base_model"] = tuner

    def __getattr__(self, name: str) -> Any:
        tuner = self._modules["base_model"]
        return tuner if name == "base_model" else getattr(tuner, name)


def refuse_if_offloaded(model: nn.Module) -> None:
    if any(map(_libraries.accelerate.offloaded_tensors, model.modules())) and any(map(cell_of, model.parameters())):
        raise CheckpointError(
            "An adapter cannot be loaded into a model that a device_map offloads. Load both without a device_map and "
            "call qrepack.offload, or merge the adapter into the model first."
        )


def require_peft(source: object) -> Any:
    if find_spec("peft") is None:
        raise CheckpointError(f"{source} holds an adapter, and loading it needs PEFT. Run `pip install peft`.")
    import peft

    return peft


def read_adapter(folder: Path, model: nn.Module) -> tuple[Any, dict[str, Tensor]]:
    """Read the config and the tensors of PEFT's folder."""
    config = _config_from(read_json(folder / ADAPTER_CONFIG), folder / ADAPTER_CONFIG)
    # transformers 4 renames the layers of older multimodal models like this. For version 5, PEFT does it by itself.
    is_old = _libraries.transformers.is_model(model) and not _libraries.transformers.is_version_5()
    renames = getattr(model, "_checkpoint_conversion_mapping", None) if is_old else None
    if not any((folder / f"adapter_model.{kind}").is_file() for kind in ("safetensors", "bin")):
        raise CheckpointError(f"{folder} has an {ADAPTER_CONFIG}, but no adapter_model.safetensors. Download it too.")
    try:
        return config, require_peft(folder).load_peft_weights(str(folder), device="cpu", key_mapping=renames)
    except (EOFError, OSError, RuntimeError, SafetensorError, pickle.UnpicklingError) as error:
        raise CheckpointError(
            f"Cannot read the adapter's tensors in {folder} ({error!s:.100}). The file may be cut short, or be only a "
            "pointer of Git LFS. Download it again."
        ) from error


def add_from_folder(model: Any, folder: Path, name: str, base: StoredTensors, *, strict: bool) -> None:
    """Load PEFT's files. transformers' own `load_adapter` rounds them to the base's dtype, and skips some tensors."""
    config, state = read_adapter(folder, model)
    is_saved_together = folder == base.location.folder.path and any(map(is_adapter_key, base))
    if any(layer.get("merged_adapters") for nested in outline_in(base).get("layers", {}).values() for layer in nested):
        raise CheckpointError(
            f"{base.location.path} was saved with a merged adapter, which that of {folder} would be added to. Move "
            f"{ADAPTER_CONFIG} away for the model as it was saved, or unload the merged adapter and save it again."
        )
    if is_saved_together and rewrites_base(getattr(config, "init_lora_weights", None)):
        config.init_lora_weights = True  # Earlier versions wrote PEFT's files beside the rewritten base.
    refuse_if_offloaded(model)
    with _tied_as_in_training(model, outline_in(base) if folder == base.location.folder.path else {}):
        try:
            tuner = inject(model, config, name)
        except (TypeError, ValueError) as error:
            raise CheckpointError(
                f"PEFT cannot add the adapter of {folder / ADAPTER_CONFIG} to this model ({error!s:.300}). Correct "
                "that file, or move it away to load the base model alone."
            ) from error
    if any(tensor.dtype == torch.float32 for tensor in state.values()):
        tuner._cast_adapter_dtype(name, autocast_adapter_dtype=True)
    fill(tuner, state, name, folder, strict=strict)


def fill(tuner: Any, state: dict[str, Tensor], name: str, source: object, *, strict: bool) -> None:
    """Give an adapter its values, and account for every tensor."""
    state = {key if key.startswith("base_model.") else f"base_model.model.{key}": value for key, value in state.items()}
    holder = _Holder(tuner)
    given = set(state)
    try:
        result = require_peft(source).set_peft_model_state_dict(holder, state, name)
    except (KeyError, RuntimeError) as error:
        raise CheckpointError(
            f"{source} does not fit the model ({error!s:.300}). Pass the adapter's own base."
        ) from error
    missing = _unfilled(holder, result.missing_keys, name)
    if unexpected := [key for key in result.unexpected_keys if not _is_spare(key, given)]:
        problem = f"has tensors for which the model has no layer: {abridged(unexpected)}"
    elif missing:
        problem = f"lacks {abridged(missing)}, which its config asks for"
    else:
        return
    message = f"The adapter {source} {problem}. Load it into the model and the class that it was trained on."
    if strict:
        raise CheckpointError(message)
    warn(message)


def _is_spare(key: str, given: set[str]) -> bool:
    """Tell whether PEFT writes a tensor that it never reads."""
    # After a resize, it writes a trained embedding or head under two names.
    is_second_name = ".modules_to_save." in key and key.replace(".modules_to_save.", ".") in given
    # PEFT 0.17 writes VeRA's projections, and then draws them again from their seed.
    return is_second_name or key.startswith("base_model.vera_")


def _unfilled(holder: nn.Module, missing_keys: list[str], name: str) -> list[str]:
    """List an adapter's tensors that kept their first values. One that is tied may be filled under another key."""
    tensors = tensors_in(holder)
    filled = {identity(tensors[key]) for key in tensors.keys() - set(missing_keys)}
    own = [key for key in missing_keys if _STORED_PART.search(key) and f".{name}." in f"{key}."]
    return [key for key in own if identity(tensors[key]) not in filled]


def add_from_outline(model: Any, outline: Json, files: StoredTensors) -> None:
    """Add the adapters that a save has described, with the tensors that lie among the weights."""
    source = files.location.path
    refuse_if_offloaded(model)
    for name, fields in outline["configs"].items():
        config = _config_from(fields, source)
        config.base_model_name_or_path = config.base_model_name_or_path or vars(model).get("name_or_path")
        with _tied_as_in_training(model, outline):
            inject(model, config, name)
    layers, tensors = adapted_layers(model), tensors_in(model)
    places = {bare_name(key, model): tensors[key] for key in adapter_keys(model)}
    if strangers := sorted(places.keys() ^ outline["keys"] | outline["keys"] - set(files)):
        raise CheckpointError(
            f"The adapters in {source} do not fit the model, as {strangers[0]} shows. Load them with the class and the "
            "version of PEFT that saved them."
        )
    for key, tensor in places.items():
        stored = files[key]
        # A cast of the base reaches the adapters, except that PEFT's layers can keep float32 over any base.
        is_kept = stored.dtype == torch.float32 and ".modules_to_save." not in key
        tensor.data = stored.to(tensor.device, stored.dtype if is_kept else tensor.dtype, copy=True)
    for path, states in outline["layers"].items():
        for layer, state in zip(layers[path], states, strict=True):
            vars(layer).update({name: state[name] for name in LAYER_STATE if name in state})


def inject(model: Any, config: Any, name: str) -> Any:
    """Add an adapter's layers to the model in place, frozen, and return PEFT's tuner."""
    config.inference_mode = True
    tuner = require_peft(name).PEFT_TYPE_TO_TUNER_MAPPING[config.peft_type](model, config, name)
    model._hf_peft_config_loaded = True
    return tuner


@contextmanager
def _tied_as_in_training(model: Any, outline: Json) -> Iterator[None]:
    if not outline.get("tied") or getattr(model.config, "tie_word_embeddings", True):
        yield
        return
    model.config.tie_word_embeddings = vars(model)[WAS_TIED] = True
    try:
        yield
    finally:
        model.config.tie_word_embeddings = False


def _config_from(fields: Json, source: object) -> Any:
    peft = require_peft(source)
    try:
        config = peft.PeftConfig.from_peft_type(**fields)
    except (KeyError, TypeError, ValueError) as error:
        raise CheckpointError(
            f"PEFT cannot read the adapter's config in {source} ({error!r:.200}). Upgrade PEFT, or correct the config."
        ) from error
    if config.peft_type is None or config.is_prompt_learning or config.is_adaption_prompt:
        raise CheckpointError(
            f"The adapter in {source} runs only inside a PeftModel. Load its base, and pass both to "
            "peft.PeftModel.from_pretrained."
        )
    return config
