"""Puts qrepack into the `from_pretrained` and `save_pretrained` of transformers and diffusers, for `patch()`."""

import inspect
from collections.abc import Callable
from functools import cache, partial, wraps
from types import ModuleType
from typing import Any

import wrapt

from .._libraries import unknown_library
from .loaders import load_diffusers_model, load_pipeline, load_transformers_model
from .overrides import Layer, Override, lock
from .savers import save_model

_Function = Callable[..., Any]
_FIRST_PARAMETERS = {"from_pretrained": "pretrained_model_name_or_path", "save_pretrained": "save_directory"}
# The Auto classes and transformers' `pipeline` end in these.
_REPLACEMENTS: dict[str, dict[str, Any]] = {
    "transformers.modeling_utils": {
        "PreTrainedModel.from_pretrained": load_transformers_model,
        "PreTrainedModel.save_pretrained": save_model,
    },
    "diffusers.models.modeling_utils": {
        "ModelMixin.from_pretrained": load_diffusers_model,
        "ModelMixin.save_pretrained": save_model,
    },
    "diffusers.pipelines.pipeline_utils": {"DiffusionPipeline.from_pretrained": load_pipeline},
}


class _LibraryLayer(Layer):
    """Its overrides come from the modules that have been imported so far, and it imports none."""

    def __init__(self) -> None:
        super().__init__("patch()", height=1, overrides=[])
        self.modules: list[ModuleType] = []

    def _check_internals(self) -> None:
        self.overrides = [override for module in self.modules for override in _overrides_in(module)]

    def add(self, module: ModuleType) -> None:
        with lock:
            if self.is_held:
                self.overrides = [*self.overrides, *_overrides_in(module)]
                self.hold()
                self.release()
            self.modules.append(module)


@cache
def library_layer() -> Layer:
    layer = _LibraryLayer()
    for module in _REPLACEMENTS:
        wrapt.register_post_import_hook(layer.add, module)
    return layer


def _overrides_in(module: ModuleType) -> list[Override]:
    overrides = []
    for path, replacement in _REPLACEMENTS[module.__name__].items():
        class_name, name = path.split(".")
        owner, expected = getattr(module, class_name, None), _FIRST_PARAMETERS[name]
        method = getattr(owner, name, None)
        parameters = inspect.signature(method).parameters if callable(method) else {}
        # Their other parameters change with every release. A wrapper from a third library may only take `*args`.
        if not any(key == expected or value.kind is value.VAR_POSITIONAL for key, value in parameters.items()):
            raise unknown_library(module, path, expected)
        overrides.append(Override(owner, name, expected, partial(_method, name, replacement)))
    return overrides


def _method(name: str, replacement: _Function, original: _Function) -> Any:
    @wraps(original)
    def method(subject: object, /, *args: Any, **kwargs: Any) -> Any:
        return replacement(original, subject, *args, **kwargs)

    return classmethod(method) if name == "from_pretrained" else method
