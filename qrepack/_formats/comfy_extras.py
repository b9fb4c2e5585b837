"""What ComfyUI keeps among a model's tensors that is no weight. A load skips it, and an export keeps it."""

import re

from torch import nn

from .. import _libraries

# The first two are a text encoder's tokenizer. The last picks one of ComfyUI's attention kernels.
_EXTRA = re.compile(r"(^|\.)(spiece_model|tekken_model|comfy_attention\.config)$")
# This empty tensor switches on in ComfyUI what `zero_cond_t` does in the config of diffusers' Qwen-Image.
ZERO_TIMESTEP = "__index_timestep_zero__"


def is_comfy_extra(model: nn.Module, key: str) -> bool:
    """Tell whether the model loses nothing by skipping a key."""
    if key == ZERO_TIMESTEP:
        if _libraries.diffusers.is_model(model) and not any("QwenImage" in cls.__name__ for cls in type(model).mro()):
            return True  # The marker means nothing to any other model of the library.
        config = getattr(model, "config", None)
        return bool(getattr(config, "zero_cond_t", False))
    return bool(_EXTRA.search(key))
