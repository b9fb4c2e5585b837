"""Builds any architecture of transformers small, and a few of diffusers, with inputs for each."""

import inspect
from copy import deepcopy

import diffusers
import torch
import transformers
from optimum import quanto
from transformers.models.auto import modeling_auto

_SIZES = {
    64: "hidden_size d_model n_embd dim embed_dim embedding_size hidden_dim emb_dim word_embed_proj_dim projection_dim",
    160: "intermediate_size ffn_dim d_ff n_inner encoder_ffn_dim decoder_ffn_dim ffn_hidden_size intermediate_size_mlp",
    32: "moe_intermediate_size shared_expert_intermediate_size kv_lora_rank q_lora_rank image_size",
    16: "head_dim d_kv v_head_dim patch_size",
    8: "rotary_dim qk_rope_head_dim qk_nope_head_dim",
    4: "num_attention_heads n_head n_heads num_heads encoder_attention_heads decoder_attention_heads "
    "num_key_value_heads num_experts num_local_experts n_routed_experts",
    2: "num_hidden_layers n_layer n_layers num_layers encoder_layers decoder_layers num_decoder_layers "
    "num_encoder_layers depth num_experts_per_tok",
    1: "n_group topk_group first_k_dense_replace",
    300: "vocab_size",
}
_SMALL = {name: size for size, names in _SIZES.items() for name in names.split()}
_PER_LAYER = ("layer_types", "mlp_layer_types", "layers_block_type")
_SPECIAL = {
    "bit": {"embedding_size": 32, "hidden_sizes": [128], "depths": [1], "num_groups": 4},
    "convnext": {"hidden_sizes": [16, 32], "depths": [1, 1], "num_stages": 2, "patch_size": 4},
    "resnet": {"embedding_size": 16, "hidden_sizes": [32, 64], "depths": [1, 1]},
    "deepseek_v3": {"head_dim": 8, "qk_head_dim": 16},
    "esm": {"vocab_size": 300, "pad_token_id": 1, "mask_token_id": 2},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "wav2vec2": {"conv_dim": [16] * 7, "num_conv_pos_embeddings": 16, "num_conv_pos_embedding_groups": 2},
    "whisper": {"max_source_positions": 16, "suppress_tokens": None, "begin_suppress_tokens": None},
}
_TEXT = {"hidden_size": 64, "intermediate_size": 160, "num_hidden_layers": 2, "vocab_size": 300}
_TEXT |= {
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "rope_scaling": {"type": "mrope", "mrope_section": [2, 3, 3]},
}
_VISION = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 64}
# The sizes of these configs depend on each other, so their constructors get them all.
_WHOLE = {"qwen2_5_vl": {"text_config": _TEXT, "vision_config": _VISION, "vision_start_token_id": 299}}
_HEADS = ("SEQ_TO_SEQ_CAUSAL_LM", "IMAGE_TEXT_TO_TEXT", "MASKED_LM", "CAUSAL_LM", "IMAGE_CLASSIFICATION")
_MOST_PARAMETERS = 20e6

_ATTENTION = {"num_attention_heads": 2, "attention_head_dim": 16, "num_layers": 1}
_UNET = {"block_out_channels": [32, 32], "layers_per_block": 1, "sample_size": 8}
# The arguments of each class, and the shapes of its inputs.
DIFFUSERS = {
    "AutoencoderKL": ({"block_out_channels": [32]}, {"sample": (1, 3, 8, 8)}),
    "AutoencoderKLWan": ({"base_dim": 8, "z_dim": 16, "num_res_blocks": 1}, {"sample": (1, 3, 1, 16, 16)}),
    "UNet2DConditionModel": (
        _UNET
        | {"down_block_types": ["DownBlock2D", "CrossAttnDownBlock2D"], "cross_attention_dim": 32}
        | {"up_block_types": ["CrossAttnUpBlock2D", "UpBlock2D"]},
        {"sample": (1, 4, 8, 8), "timestep": (1,), "encoder_hidden_states": (1, 3, 32)},
    ),
    "UNet2DModel": (
        _UNET
        | {"down_block_types": ["DownBlock2D", "AttnDownBlock2D"], "up_block_types": ["AttnUpBlock2D", "UpBlock2D"]},
        {"sample": (1, 3, 8, 8), "timestep": (1,)},
    ),
    "FluxTransformer2DModel": (
        _ATTENTION
        | {"in_channels": 16, "num_single_layers": 1, "joint_attention_dim": 32, "pooled_projection_dim": 32}
        | {"axes_dims_rope": [4, 6, 6]},
        {"hidden_states": (1, 4, 16), "encoder_hidden_states": (1, 3, 32), "pooled_projections": (1, 32)}
        | {"timestep": (1,), "img_ids": (4, 3), "txt_ids": (3, 3)},
    ),
    "SD3Transformer2DModel": (
        _ATTENTION
        | {"sample_size": 8, "joint_attention_dim": 32, "caption_projection_dim": 32, "pooled_projection_dim": 32}
        | {"pos_embed_max_size": 8},
        {"hidden_states": (1, 16, 8, 8), "encoder_hidden_states": (1, 3, 32), "pooled_projections": (1, 32)}
        | {"timestep": (1,)},
    ),
    "PixArtTransformer2DModel": (
        _ATTENTION | {"sample_size": 8, "cross_attention_dim": 32},
        {"hidden_states": (1, 4, 8, 8), "encoder_hidden_states": (1, 3, 32), "timestep": (1,)},
    ),
    "WanTransformer3DModel": (
        _ATTENTION | {"in_channels": 4, "out_channels": 4, "text_dim": 32, "ffn_dim": 64, "rope_max_seq_len": 32},
        {"hidden_states": (1, 4, 2, 8, 8), "timestep": (1,), "encoder_hidden_states": (1, 3, 32)},
    ),
    "CogVideoXTransformer3DModel": (
        _ATTENTION
        | {"in_channels": 4, "out_channels": 4, "text_embed_dim": 32, "max_text_seq_length": 3}
        | {"sample_width": 8, "sample_height": 8, "sample_frames": 5, "time_embed_dim": 32},
        {"hidden_states": (1, 2, 4, 8, 8), "encoder_hidden_states": (1, 3, 32), "timestep": (1,)},
    ),
}


def all_names():
    return [*sorted(transformers.CONFIG_MAPPING.keys()), *DIFFUSERS]


def _shrunk(content):
    small = {}
    for name, value in content.items():
        if isinstance(value, dict):
            value = _shrunk(value)
        elif name in _SMALL and type(value) is int:
            value = min(value, _SMALL[name]) if name.endswith("_size") and name[0] in "ip" else _SMALL[name]
        elif name in _PER_LAYER and value:
            value = [value[0], value[-1]]
        elif str(name).endswith(("token_id", "token_index")) and type(value) is int and value >= _SMALL["vocab_size"]:
            value = 200 + value % 100
        small[name] = value
    return small


def _class_of(name):
    tables = [*(getattr(modeling_auto, f"MODEL_FOR_{head}_MAPPING_NAMES") for head in _HEADS)]
    found = next(table[name] for table in (*tables, modeling_auto.MODEL_MAPPING_NAMES) if name in table)
    return getattr(transformers, found if isinstance(found, str) else found[0])


def build(name):
    """Returns a float32 model with noise on every parameter, so that no two are alike. Raises if it cannot be small."""
    torch.manual_seed(0)
    if name in DIFFUSERS:
        model = getattr(diffusers, name)(**DIFFUSERS[name][0])
    else:
        config_class, cls = transformers.CONFIG_MAPPING[name], _class_of(name)
        content = _shrunk(config_class().to_dict()) | _SPECIAL.get(name, {})
        config = config_class.from_dict(
            {k: v for k, v in content.items() if k not in ("stage_names", "out_features", "out_indices")}
        )
        config = config_class(**deepcopy(_WHOLE[name])) if name in _WHOLE else config
        config = config if isinstance(config, cls.config_class) else config.get_text_config()
        with torch.device("meta"):
            assert sum(parameter.numel() for parameter in cls(config).parameters()) < _MOST_PARAMETERS
        model = cls(config)
    with torch.no_grad():
        for parameter in filter(torch.is_floating_point, model.parameters()):
            parameter.add_(torch.randn_like(parameter), alpha=0.01)
    return model.eval()


@torch.no_grad()
def output_of(model, dtype):
    torch.manual_seed(1)
    name, ids = type(model).__name__, torch.arange(3, 15)[None]
    if name in DIFFUSERS:
        return model(**{key: torch.rand(shape).to(dtype) for key, shape in DIFFUSERS[name][1].items()})[0]
    config, taken = model.config, inspect.signature(model.forward).parameters
    size = getattr(getattr(config, "vision_config", config), "image_size", 32)
    makers = {
        "input_ids": lambda: ids,
        "pixel_values": lambda: torch.rand(1, 3, size, size).to(dtype),
        "input_values": lambda: torch.rand(1, 2000).to(dtype),
        "input_features": lambda: torch.rand(1, config.num_mel_bins, 2 * config.max_source_positions).to(dtype),
    }
    inputs = {model.main_input_name: makers[model.main_input_name]()}
    if "return_loss" in taken:
        inputs["pixel_values"] = makers["pixel_values"]()
    if "decoder_input_ids" in taken:
        inputs["decoder_input_ids"] = ids
    return model(**inputs)[0]


def dequantized(model, key):
    """The values of what a quantized model has for a parameter of the float model, or None if it is not quantized."""
    path, _, name = key.rpartition(".")
    tensor = getattr(module := model.get_submodule(path), name)
    if isinstance(tensor, torch.nn.ModuleList):
        stack = torch.stack([expert.weight.dequantize() for expert in tensor])
        return stack.transpose(1, 2).contiguous() if getattr(module, "is_transposed", True) else stack
    if not isinstance(tensor, quanto.QTensor):
        return None
    return tensor.dequantize().T.contiguous() if hasattr(module, "nf") else tensor.dequantize()
