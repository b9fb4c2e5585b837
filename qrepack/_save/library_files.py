"""Writes the files that belong to a model's library: its configs, and PEFT's files for an adapter."""

from pathlib import Path
from typing import Any

from torch import nn

from .. import _libraries
from .._adapters.base_record import record_base
from .._files.file_names import DIFFUSERS_STEM, TRANSFORMERS_STEM
from .._libraries.peft import MODEL_PATH
from .._model.qmodules import is_known_to_quanto, is_qmodule
from .._tensor.tensor import whole_weights
from .._tensor.views import values_of


def weights_stem(model: nn.Module) -> str:
    return DIFFUSERS_STEM if _libraries.diffusers.is_model(model) else TRANSFORMERS_STEM


def write_config(model: Any, folder: Path, is_untied: bool) -> bool:
    """Write the model's configs. Tell whether they still declare ties, though `is_untied` says that one is gone."""
    layers = list(filter(is_qmodule, model.modules()))
    if _libraries.transformers.is_model(model):
        return _libraries.transformers_configs.write_config(model, folder, is_untied, bool(layers))
    if _libraries.diffusers.is_model(model):
        # diffusers loads unaided what its `QuantoConfig` has made, but would not keep a subclass's own code.
        is_native = (
            layers
            and _libraries.diffusers.made_by_quanto_config(model, layers)
            and all(map(is_known_to_quanto, layers))
        )
        (model if is_native else _libraries.diffusers.stand_in_for_saving(model, bool(layers))).save_config(folder)
    return False


def write_adapter(model: Any, folder: Path) -> None:
    """Write a model's one adapter as PEFT's own files."""
    from peft import get_peft_model_state_dict
    from safetensors.torch import save_file

    ((name, config),) = model.peft_config.items()
    with whole_weights():
        state = get_peft_model_state_dict(model, adapter_name=name, save_embedding_layers=False)
    prefix = "" if _libraries.peft.wrapped_part(model) else f"{MODEL_PATH}."
    tensors = {prefix + key: values_of(value).detach().cpu().clone().contiguous() for key, value in state.items()}
    save_file(tensors, folder / "adapter_model.safetensors", {"format": "pt"})
    record_base(model)
    config.save_pretrained(str(folder))
