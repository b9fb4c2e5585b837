"""What the configs of transformers and diffusers have in common.

Note [The marker]
To the libraries' loaders, a quantized weight's parts are unexpected keys and the weight is a missing one. They log
that, and return a model with random or meta weights. So a saved config has a `quantization_config` with a sentence in
it: in place of the method for diffusers, and of the qtype for transformers, which skips unknown methods. They refuse
it before they read a weight, and quote the sentence. quanto's own loaders call `from_config`, which ignores it.
"""

from importlib import import_module
from typing import Any, NamedTuple

from .._errors import CheckpointError

Json = dict[str, Any]
CONFIG, GENERATION_CONFIG = "config.json", "generation_config.json"

BUILD_IT = "Build the model yourself, and pass it to qrepack.load."
# The markers of all versions end like this, and are recognized by it.
_REMEDY = "Call qrepack.patch() first, or load it with qrepack.from_pretrained."
# This completes the libraries' "... but found" and "Unknown quantization type, got".
MARKER = f"a quantized model that needs the qrepack package. {_REMEDY}"


class RemoteCode(NamedTuple):
    """Where to find the Python files of a checkpoint whose code the caller trusts."""

    source: str
    subfolder: str | None
    hub: dict[str, Any]


class UnknownOptions(TypeError):
    def __init__(self, names: list[str], taker: str) -> None:
        super().__init__(
            f"from_pretrained got an unexpected keyword argument: {', '.join(map(repr, names))}. Neither qrepack nor "
            f"{taker} takes that. Correct the name, or leave it out."
        )


def class_named_by(config: Json) -> Any:
    is_diffusers = "_class_name" in config
    name = config["_class_name"] if is_diffusers else next(iter(config.get("architectures") or ()), None)
    library = "diffusers" if is_diffusers else "transformers"
    try:
        return getattr(import_module(library), str(name))
    except (ImportError, AttributeError) as error:
        raise CheckpointError(
            f"{CONFIG} names the class {name!r}, and no installed {library} has it. {BUILD_IT}"
        ) from error


def is_marked(config: object) -> bool:
    """Tell whether a library's config, or the JSON of one, has the marker."""
    if isinstance(config, dict):
        return _REMEDY in str(config.get("quantization_config"))
    return _REMEDY in str(getattr(config, "quantization_config", None))
