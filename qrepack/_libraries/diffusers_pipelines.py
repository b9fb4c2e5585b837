"""diffusers' pipelines: the arguments that they take, and the classes that their index names."""

import inspect
from collections.abc import Collection, Mapping
from typing import Any, Protocol

import torch
from torch import nn

from .._errors import CheckpointError
from .classes import derives_from, library_version, shallow_copy
from .configs import UnknownOptions
from .wrappers import unwrapped

_LOADER_OPTIONS = (
    *("trust_remote_code", "custom_pipeline", "custom_revision", "load_connected_pipeline", "enable_pag"),
    *("use_safetensors", "low_cpu_mem_usage", "disable_mmap"),
)


def is_pipeline_class(cls: object) -> bool:
    if not isinstance(cls, type):
        return False
    return derives_from(cls, "diffusers", "DiffusionPipeline") or cls.__module__ == "diffusers.pipelines.auto_pipeline"


def arguments_of(cls: Any) -> Collection[str] | None:
    """Name a pipeline's components and settings, or return None for a class that only picks another."""
    if cls.__name__ == "DiffusionPipeline" or not derives_from(cls, "diffusers", "DiffusionPipeline"):
        return None
    return inspect.signature(cls.__init__).parameters


def check_arguments(cls: type, given: Collection[str]) -> None:
    """Refuse the keywords that diffusers would drop, with a line in its log."""
    if (taken := arguments_of(cls)) is None or "custom_pipeline" in given:
        return
    if unknown := [name for name in given if name not in (*taken, *_LOADER_OPTIONS)]:
        raise UnknownOptions(unknown, cls.__name__)


def component_class(name: str, library: str, class_name: str) -> Any:
    from diffusers.pipelines.pipeline_loading_utils import simple_get_class_obj

    try:
        return simple_get_class_obj(library, class_name)
    except (ImportError, AttributeError, ValueError) as error:
        raise CheckpointError(
            f"The pipeline's {name} is a {library}.{class_name}, which is not installed. Install it, or load that "
            f"component yourself and pass it in as {name}=."
        ) from error


def dtype_argument(dtypes: Mapping[str, torch.dtype | None]) -> dict[str, Any]:
    """Return the keyword argument that gives each component its own dtype."""
    return {"dtype" if library_version("diffusers") >= (0, 43) else "torch_dtype": dict(dtypes)}


def index_of(pipeline: Any, models: Mapping[str, nn.Module]) -> str:
    """Return the text of `model_index.json`, which names the models' classes and not those of their wrappers."""
    stand_in = shallow_copy(pipeline)
    stand_in.register_modules(**{name: unwrapped(model) for name, model in models.items()})
    return str(stand_in.to_json_string())


class Pipeline(Protocol):
    """A diffusers pipeline."""

    @property
    def components(self) -> dict[str, Any]: ...
