"""Asks diffusers how it loads a single file: which config it chooses, and how it converts the original names."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn

from .classes import derives_from
from .configs import Json

Converter = Callable[[dict[str, Tensor]], Mapping[str, object]]
_QUANTO_QTYPES = {"int8": "qint8", "float8": "qfloat8", "int4": "qint4", "int2": "qint2"}


def _recipe_of(cls: object) -> Json | None:
    """Find the class in diffusers' table. Its own search would import every model that the table names."""
    if not (isinstance(cls, type) and derives_from(cls, "diffusers", "ModelMixin")):
        return None
    from diffusers.loaders.single_file_model import SINGLE_FILE_LOADABLE_CLASSES as recipes

    return next((recipes[base.__name__] for base in cls.__mro__ if base.__name__ in recipes), None)


def has_converter(cls: object) -> bool:
    return _recipe_of(cls) is not None


def converter_of(model: Any) -> Converter | None:
    if (recipe := _recipe_of(type(model))) is None:
        return None
    rename = recipe["checkpoint_mapping_fn"]
    is_flux3 = any(base.__name__ == "Flux3Transformer2DModel" for base in type(model).__mro__)
    prepare = _with_qkv_apart if is_flux3 else dict
    return lambda state: rename(checkpoint=prepare(state), config=dict(model.config))


def _with_qkv_apart(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """ComfyUI's int8 files of FLUX.3 join three projections that the original, and so the converter, has apart."""
    result = dict(state)
    for key in state:
        if key.endswith(".qkv.weight"):
            block = key.removesuffix("qkv.weight")
            for letter, rows in zip("qkv", result.pop(key).chunk(3), strict=True):
                result[f"{block}{letter}_proj.weight"] = rows
    return result


def usual_subfolders(cls: object) -> list[str]:
    """List where a pipeline keeps a model of this class. Without a class, it is taken for the denoiser."""
    recipe = _recipe_of(cls)
    return [recipe["default_subfolder"]] if recipe and "default_subfolder" in recipe else ["transformer", "unet"]


def config_source(cls: object, state: Mapping[str, Tensor]) -> tuple[str, str | None]:
    """Return the hub id and the subfolder of the config that diffusers chooses for a state dict."""
    from diffusers.loaders.single_file_utils import fetch_diffusers_config

    found = fetch_diffusers_config(state)
    return found["pretrained_model_name_or_path"], (_recipe_of(cls) or {}).get(
        "default_subfolder", found.get("subfolder")
    )


def suits(cls: Any, config: Json) -> bool:
    """Tell a config of diffusers from the original model's, which names another class and has other fields."""
    import diffusers

    name, fields = config.get("_class_name"), {field for field in config if not field.startswith("_")}
    is_known = any(base.__name__ == name for base in cls.__mro__) or (name and hasattr(diffusers, str(name)))
    return bool(is_known) or fields <= inspect.signature(cls.__init__).parameters.keys()


def with_current_names(cls: object, options: Mapping[str, Any]) -> dict[str, Any]:
    """Rename the options that `from_single_file` still takes under older names."""
    legacy = (_recipe_of(cls) or {}).get("legacy_kwargs", {})
    return {legacy.get(name, name): value for name, value in options.items()}


def config_from_original(cls: object, original: object, state: Mapping[str, Tensor], options: Json) -> Json | None:
    """Have diffusers convert the original model's YAML config, if it can for this class."""
    from diffusers.loaders.single_file_utils import fetch_original_config

    if (convert := (_recipe_of(cls) or {}).get("config_mapping_fn")) is None:
        return None
    if isinstance(original, str):
        original = fetch_original_config(original, local_files_only=options.get("local_files_only"))
    taken = {name: options.pop(name) for name in inspect.signature(convert).parameters if name in options}
    return dict(convert(original_config=original, checkpoint=state, **taken))


def hub_file(link: str) -> tuple[str, str] | None:
    """Return the repository and the file that a link to the hub names."""
    from diffusers.loaders.single_file_utils import _extract_repo_id_and_weights_name, is_valid_url

    repository, name = _extract_repo_id_and_weights_name(link) if is_valid_url(link) else (None, None)
    return (repository, name) if repository and name else None


def quanto_request(cls: Any, config: Any) -> tuple[str, Callable[[str, nn.Module], bool]] | None:
    """Return the qtype of a `QuantoConfig`, and the test for the layers that diffusers would leave float under it."""
    if type(config).__name__ != "QuantoConfig":
        return None
    names = set[str]()
    for listed in (config.modules_to_not_convert, cls._keep_in_fp32_modules):
        names.update([listed] if isinstance(listed, str) else listed or ())

    def stays_float(name: str, module: nn.Module) -> bool:
        return not isinstance(module, nn.Linear) or name in names or not names.isdisjoint(name.split("."))

    return _QUANTO_QTYPES[config.weights_dtype], stays_float
