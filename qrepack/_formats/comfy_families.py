"""The models whose layers ComfyUI takes in int8, and those for which it does not.

Note [ComfyUI's layers]
ComfyUI reads a scale only in the Linear of its `mixed_precision_ops`, which its loaders of denoisers and of large text
encoders use. Any other module gets the codes copied in as if they were the values, and at most a line in the log. So a
matrix may be quantized only where ComfyUI's own code for that model is known. This table was checked in ComfyUI 0.33.0.
"""

import re
from collections.abc import Mapping
from typing import NamedTuple

from .._entries.lazy import Lazy

# ComfyUI looks for a denoiser under each of these. The file may then hold other models too.
_PREFIXES = ("model.diffusion_model.", "model.model.", "net.")


class Family(NamedTuple):
    name: str
    mark: str  # This pattern matches the start of a key by which ComfyUI recognizes the family.
    others: str | None = None  # This matches the start of each matrix's key that is no Linear's in ComfyUI.


# ComfyUI's loaders of these never read a scale. A ControlNet also has the keys of the denoiser that it controls.
_UNQUANTIZED = (
    Family(
        "a ControlNet or a model patch",
        r"(model\.)?control_model\.|controlnet_\w+\.|control_(blocks|layers|all_x_embedder)\.|zero_convs\."
        r"|control_img_in\.|after_proj_list\.|lora_controlnet$|lllite_|feature_embedder\.mid_layer_norm\.",
    ),
)
_CHECKED = (
    Family("HunyuanVideo", r"txt_in\.individual_token_refiner\.", r"cond_type_embedding\."),
    Family("FLUX", r"double_blocks\.0\.img_attn\.norm\.key_norm\."),
    Family("Wan", r"head\.modulation$", r"motion_encoder\.|trainable_cond_mask\."),
    Family("Qwen-Image", r"transformer_blocks\.0\.img_mlp\.net\.", r"time_text_embed\.addition_t_embedding\."),
    Family("Z-Image or Lumina 2", r"noise_refiner\.0\.attention\.k_norm\."),
    Family("HiDream", r"caption_projection\.0\.linear\.", r"\w+\.\d+\.block\.ff_i\.gate\."),
    Family("Krea 2", r"txtfusion\.projector\."),
    Family("Anima or Cosmos-Predict2", r"blocks\.0\.mlp\.layer1\.", r"llm_adapter\.embed\."),
    Family("LTX-Video", r"patchify_proj\."),
    Family("Stable Diffusion 3", r"joint_blocks\.0\.context_block\."),
    Family("Stable Diffusion's UNet", r"input_blocks\.0\.0\.weight$", r"label_emb\.weight$"),
    Family("T5-XXL", r"encoder\.block\.23\.layer\.1\.", r"(?!encoder\.block\.)|.*relative_attention_bias"),
    # ComfyUI renames the weight of the head, and not its scale.
    Family("a language model", r"model\.layers\.0\.self_attn\.k_proj\.", r"(?!model\.layers\.|visual\.blocks\.)"),
)
# These never get a scale either, but their keys also occur inside the models above.
_UNQUANTIZED_ALONE = (
    Family("CLIP", r"(text|vision)_model\.encoder\.layers\.|(visual\.)?transformer\.resblocks\."),
    Family("a VAE", r"decoder\.(conv_in|conv1|mid|middle)\."),
    Family("a T5 below the size XXL", r"encoder\.block\.11\.layer\.0\.SelfAttention\."),
)
_T5_XL = ("encoder.block.23.layer.1.DenseReluDense.wi_1.weight", 5120)  # It has XXL's keys, and these rows.


class Model(NamedTuple):
    """The model that ComfyUI finds in a file."""

    family: Family | None
    prefix: str
    takes_int8: bool = True

    def why_float(self, key: str) -> str | None:
        if not key.startswith(self.prefix):
            return "they belong to another model than the denoiser"
        others = self.family and self.family.others
        if others and re.match(others, key.removeprefix(self.prefix)):
            return "ComfyUI has no Linear for them"
        return None


def model_in(entries: Mapping[str, Lazy]) -> Model:
    prefix = next((prefix for prefix in _PREFIXES if any(key.startswith(prefix) for key in entries)), "")
    keys = [key.removeprefix(prefix) for key in entries if key.startswith(prefix)]
    key, rows = _T5_XL
    if key in entries and entries[key].shape[0] == rows:
        return Model(_UNQUANTIZED_ALONE[-1], prefix, takes_int8=False)
    for family in (*_UNQUANTIZED, *_CHECKED, *_UNQUANTIZED_ALONE):
        if any(map(re.compile(family.mark).match, keys)):
            return Model(family, prefix, takes_int8=family in _CHECKED)
    return Model(None, prefix)
