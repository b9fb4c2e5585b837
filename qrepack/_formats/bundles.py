"""Tells the models apart in a file that holds a whole pipeline, each under a prefix of its own."""

import re
from collections.abc import Iterable

DENOISER = "model.diffusion_model."
AUTOENCODERS = ("vae.", "first_stage_model.")
_ENCODER = r"(text_encoders\.\w+|cond_stage_model|conditioner\.embedders\.\d+)\.(transformer\.)?"
_OTHERS = ("model_ema.", "control_model.", "audio_vae.", "vocoder.", "text_embedding_projection.")
_PREFIX = re.compile("|".join([*map(re.escape, (DENOISER, *AUTOENCODERS, *_OTHERS)), _ENCODER, ""]))


def keys_by_prefix(keys: Iterable[str]) -> dict[str, list[str]]:
    """Group the keys by their model's prefix. Those without a known one are under the empty prefix."""
    groups: dict[str, list[str]] = {}
    for key in keys:
        found = _PREFIX.match(key)
        assert found is not None
        groups.setdefault(found.group(), []).append(key)
    return groups
