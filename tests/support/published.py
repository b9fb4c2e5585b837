"""Small models with the names and the habits of published single files."""

import inspect
import json
import re
from typing import NamedTuple

import diffusers
import pytest
import torch
import transformers

from .checkpoints import write_weights
from .foreign_files import declaration
from .single_files import flux, renamed, wan

FLOAT8 = torch.float8_e4m3fn
_HEADS = {"num_attention_heads": 2, "attention_head_dim": 32}


def _build(library, name, **config):
    if not hasattr(library, name):
        pytest.skip(f"this {library.__name__} has no {name}")
    return getattr(library, name)(**config)


def _fused(state, parts, whole):
    """Join the rows of the layers whose names differ only in `parts`."""
    state = dict(state)
    for key in [key for key in state if parts[0] in key]:
        state[key.replace(parts[0], whole)] = torch.cat([state.pop(key.replace(parts[0], part)) for part in parts])
    return state


_BFL = {r"norm_q\.weight": "norm.query_norm.scale", r"norm_k\.weight": "norm.key_norm.scale"}
_BFL |= {"context_embedder": "txt_in", "single_transformer_blocks": "single_blocks"}
_BFL |= {r"\.linear_1": ".in_layer", r"\.linear_2": ".out_layer", r"(modulation\S*)\.linear": r"\1.lin"}


def flux2():
    sizes = {"in_channels": 16, "num_layers": 1, "num_single_layers": 1, "joint_attention_dim": 64}
    model = _build(diffusers, "Flux2Transformer2DModel", **sizes, **_HEADS)
    state = _fused(model.state_dict(), ("attn.to_q.", "attn.to_k.", "attn.to_v."), "img_attn.qkv.")
    state = _fused(state, ("attn.add_q_proj.", "attn.add_k_proj.", "attn.add_v_proj."), "txt_attn.qkv.")
    names = {"^transformer_blocks": "double_blocks", "attn.norm_added_": "txt_attn.norm_"}
    names |= {"attn.to_qkv_mlp_proj": "linear1", "attn.to_out.weight": "linear2.weight"}
    names |= {r"^(single\S*)\.attn": r"\1", r"\.attn.to_out.0": ".img_attn.proj", "attn.to_add_out": "txt_attn.proj"}
    names |= {r"\.attn\.": ".img_attn.", r"\.ff\.": ".img_mlp.", "ff_context": "txt_mlp"}
    names |= {"linear_in": "0", "linear_out": "2", "x_embedder": "img_in"}
    names |= {"time_guidance_embed.timestep_embedder": "time_in", r"time_guidance_embed.\w+": "guidance_in"}
    names |= _BFL | {"norm_out.linear": "final_layer.adaLN_modulation.1", "proj_out": "final_layer.linear"}
    return model, renamed(state, names)


def flux3():
    sizes = {"in_channels": 16, "cond_in_channels": 16, "num_layers": 1, "num_single_layers": 1, "flow_map": True}
    model = _build(diffusers, "Flux3Transformer2DModel", **sizes, **_HEADS, joint_attention_dim=64)
    names = {r"attn\.to_([qkv])": r"\1_proj", "attn.to_out.0": "attn_out", "attn.norm_": "norm_", "ff.linear": "mlp"}
    names |= {"x_embedders": "emb_in", "^mode_blocks": "content_mode_blocks"}
    names |= {"target_timestep_embedder": "ref_time_in", "timestep_embedder": "time_in"} | _BFL
    names |= {"norm_out.linear": "final_layer.image.adaLN_modulation.1", "proj_out": "final_layer.image.linear"}
    return model, renamed(model.state_dict(), names)


def qwen_image():
    if "zero_cond_t" not in inspect.signature(diffusers.QwenImageTransformer2DModel.__init__).parameters:
        pytest.skip("this diffusers has no Qwen-Image-Edit 2511")
    model = diffusers.QwenImageTransformer2DModel(num_layers=1, joint_attention_dim=64, zero_cond_t=True, **_HEADS)
    return model, model.state_dict()


def qwen_image_controlnet():
    model = diffusers.QwenImageControlNetModel(num_layers=1, joint_attention_dim=64, **_HEADS)
    return model, model.state_dict()


def z_image_controlnet():
    sizes = {"dim": 96, "n_heads": 3, "n_kv_heads": 3, "n_refiner_layers": 1, "control_in_dim": 33}
    places = {"control_layers_places": [0], "control_refiner_layers_places": [0]}
    model = _build(
        diffusers, "ZImageControlNetModel", **sizes, **places, add_control_noise_refiner="control_noise_refiner"
    )
    return model, model.state_dict()


def flux2_vae():
    blocks = {"down_block_types": ("DownEncoderBlock2D",), "up_block_types": ("UpDecoderBlock2D",)}
    model = _build(diffusers, "AutoencoderKLFlux2", **blocks, block_out_channels=(32,), layers_per_block=1)
    return model, model.state_dict()


def qwen_image_21():
    model = _build(diffusers, "QwenImage21Transformer2DModel", num_layers=1, context_in_dim=64, **_HEADS)
    return model, _fused(model.state_dict(), ("img_mlp.gate_layer.", "img_mlp.proj."), "img_mlp.gate_up.")


def z_image():
    sizes = {"dim": 96, "n_layers": 1, "n_refiner_layers": 1, "n_heads": 3, "n_kv_heads": 3, "cap_feat_dim": 64}
    model = _build(diffusers, "ZImageTransformer2DModel", **sizes, axes_dims=[8, 12, 12])
    state = _fused(model.state_dict(), (".to_q.", ".to_k.", ".to_v."), ".qkv.")
    return model, renamed(state, {r"all_(\w+)\.2-1": r"\1", "to_out.0": "out", r"norm_([qk])\.": r"\1_norm."})


def krea2():
    sizes = {"num_layers": 1, "num_key_value_heads": 1, "intermediate_size": 64, "axes_dims_rope": (8, 12, 12)}
    sizes |= {"text_hidden_dim": 64, "text_intermediate_size": 64, "num_layerwise_text_blocks": 1}
    sizes |= {"text_num_attention_heads": 2, "text_num_key_value_heads": 2, "num_refiner_text_blocks": 1}
    model = _build(diffusers, "Krea2Transformer2DModel", **sizes, **_HEADS)
    names = {"img_in": "first", "time_embed.linear_1": "tmlp.0", "time_embed.linear_2": "tmlp.2"}
    names |= {"time_mod_proj": "tproj.1", "txt_in.norm.weight": "txtmlp.0.scale", "txt_in.linear_1": "txtmlp.1"}
    names |= {"txt_in.linear_2": "txtmlp.3", "text_fusion": "txtfusion", "transformer_blocks": "blocks"}
    names |= {"final_layer.scale_shift_table": "last.modulation.lin", "final_layer.norm.weight": "last.norm.scale"}
    names |= {"final_layer": "last", "to_gate": "gate", "to_out.0": "wo", r"to_([qkv])\.": r"w\1.", r"\.ff\.": ".mlp."}
    names |= {r"norm_([qk])\.weight": r"qknorm.\1norm.scale", "scale_shift_table": "mod.lin"}
    names |= {"norm1.weight": "prenorm.scale", "norm2.weight": "postnorm.scale"}
    state = renamed(model.state_dict(), names)
    return model, state | {"blocks.0.mod.lin": state["blocks.0.mod.lin"].flatten()}


def anima():
    sizes = {"num_layers": 1, "text_embed_dim": 64, "adaln_lora_dim": 16, "extra_pos_embed_type": None}
    model = diffusers.CosmosTransformer3DModel(**sizes, **_HEADS)
    names = {"time_embed.t_embedder": "t_embedder.1", "time_embed.norm": "t_embedding_norm"}
    for norm, part in (("norm1", "_self_attn"), ("norm2", "_cross_attn"), ("norm3", "_mlp")):
        names[f"{norm}.linear_"] = f"adaln_modulation{part}."
    names |= {"norm_out.linear_": "final_layer.adaln_modulation.", "proj_out": "final_layer.linear"}
    names |= {"attn1": "self_attn", "attn2": "cross_attn", r"to_([qkv])\.": r"\1_proj.", "to_out.0": "output_proj"}
    names |= {r"norm_([qk])\.": r"\1_norm.", "ff.net.0.proj": "mlp.layer1", "ff.net.2": "mlp.layer2"}
    names |= {"patch_embed.proj": "x_embedder.proj.1", "transformer_blocks": "blocks", "^": "net."}
    return model, renamed(model.state_dict(), names) | {"net.llm_adapter.embed.weight": torch.ones(8, 16)}


_T5 = {"vocab_size": 32, "d_model": 64, "d_kv": 16, "d_ff": 64, "num_layers": 2, "num_heads": 4}
_TEXT = {"vocab_size": 32, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
_TEXT |= {"num_attention_heads": 2, "num_key_value_heads": 1, "bos_token_id": 1, "eos_token_id": 2}
_VISION = {"depth": 1, "hidden_size": 64, "intermediate_size": 80, "num_heads": 2, "out_hidden_size": 64}


def t5():
    model = transformers.T5EncoderModel(transformers.T5Config(**_T5, feed_forward_proj="gated-gelu"))
    return model, model.state_dict()


def umt5():
    model = transformers.UMT5EncoderModel(transformers.UMT5Config(**_T5))
    return model, {key: value for key, value in model.state_dict().items() if "embed_tokens" not in key}


def clip():
    model = transformers.CLIPTextModelWithProjection(transformers.CLIPTextConfig(**_TEXT))
    return model, model.state_dict()


def mistral():
    """The file is that of a causal model without its head."""
    model = transformers.MistralModel(transformers.MistralConfig(**_TEXT))
    return model, renamed(model.state_dict(), {"^": "model."})


def qwen25_vl():
    if transformers.__version__.startswith("4."):
        pytest.skip("its config takes other arguments")
    config = transformers.Qwen2_5_VLConfig(text_config=_TEXT, vision_config=_VISION)
    model = transformers.Qwen2_5_VLForConditionalGeneration(config)
    return model, renamed(model.state_dict(), {"model.visual": "visual", "model.language_model": "model"})


def qwen3_vl():
    vision = _VISION | {"deepstack_visual_indexes": [0], "num_position_embeddings": 16}
    config = _build(transformers, "Qwen3VLConfig", text_config=_TEXT, vision_config=vision, tie_word_embeddings=True)
    model = transformers.Qwen3VLForConditionalGeneration(config)
    return model, {key: value for key, value in model.state_dict().items() if key != "lm_head.weight"}


def qwen35():
    text = _TEXT | {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"], "head_dim": 32}
    text |= {"linear_num_key_heads": 1, "linear_num_value_heads": 1}
    config = _build(transformers, "Qwen3_5Config", text_config=text, vision_config=_VISION)
    model = transformers.Qwen3_5ForConditionalGeneration(config)
    return model, model.state_dict() | {"mtp.layers.0.mlp.up_proj.weight": torch.randn(64, 64)}


def _rotated(weight, size):
    """comfy-kitchen quantizes it, and says what the values then are."""
    layout = pytest.importorskip("comfy_kitchen.tensor").TensorWiseINT8Layout
    codes, params = layout.quantize(weight, per_channel=True, convrot=True, convrot_groupsize=size)
    return codes, params.scale, layout.dequantize(codes, params)


class Published(NamedTuple):
    """One way in which a model's file is written."""

    build: object
    layers: str  # This pattern finds the matrices that are quantized.
    codes: str  # It is "floats", "float8", "int8" or "rotated".
    scale_shape: tuple[int, ...] = ()
    scale_name: str = "weight_scale"
    input_scale_name: str | None = None
    declared_in: tuple[str, ...] = ()  # It may have "tensors" and "notes".
    bare_float8: str = "^$"  # This pattern finds the tensors that are merely cast.
    extras: tuple[tuple[str, torch.Tensor], ...] = ()
    prefix: str = ""
    fuses_qkv: bool = False

    def write(self, path, state):
        """Return the values that the file stands for, under the keys of `state`."""
        stored = dict(self.extras)
        values = {}
        layers = {}
        for key, tensor in state.items():
            layer = key.removesuffix(".weight")
            if tensor.ndim != 2 or layer == key or not re.search(self.layers, key):
                dtype = FLOAT8 if re.search(self.bare_float8, key) else torch.bfloat16
                stored[key] = tensor.to(dtype) if tensor.is_floating_point() else tensor
                values[key] = stored[key].to(tensor.dtype)
                continue
            stored[key], stored[f"{layer}.{self.scale_name}"], values[key], layers[layer] = self._quantized(tensor)
            if self.input_scale_name:
                stored[f"{layer}.{self.input_scale_name}"] = torch.tensor(2.0)
        if self.fuses_qkv:
            stored = _fused(stored, (".q_proj.", ".k_proj.", ".v_proj."), ".qkv.")
            layers = renamed(layers, {"[qkv]_proj": "qkv"})
        if "tensors" in self.declared_in:
            stored |= {f"{layer}.comfy_quant": declaration(**fields) for layer, fields in layers.items()}
        notes = {"_quantization_metadata": json.dumps({"layers": layers})} if "notes" in self.declared_in else None
        write_weights(path, renamed(stored, {"^": self.prefix}), notes)
        return values

    def _quantized(self, weight):
        if self.codes == "rotated":
            size = next(size for size in (256, 64, 16, 4) if weight.shape[1] % size == 0)
            return *_rotated(weight, size), {"format": "int8_tensorwise", "convrot": True, "convrot_groupsize": size}
        largest = weight.abs().amax(1, keepdim=True) if self.scale_shape == (-1,) else weight.abs().amax()
        scale = largest / (127 if self.codes == "int8" else 448)
        codes = (weight / scale).round().to(torch.int8) if self.codes == "int8" else (weight / scale).to(FLOAT8)
        name = "int8_tensorwise" if self.codes == "int8" else "float8_e4m3fn"
        return codes, scale.view(self.scale_shape), codes.float() * scale, {"format": name}


def _bytes(count):
    return torch.ones(count, dtype=torch.uint8)


_MARKER = ("scaled_fp8", torch.empty(0, dtype=FLOAT8))
_OLD = {"scale_name": "scale_weight", "input_scale_name": "scale_input", "extras": (_MARKER,)}
_NEW = {"input_scale_name": "input_scale"}
_ROTATED = {"codes": "rotated", "declared_in": ("tensors",)}
_BLOCKS = r"blocks\.|layers\."
_T5_LAYERS = r"\.([qkvo]|wi_\d|wo)\."

FILES = {
    "FLUX.1, scaled float8": Published(
        flux, ".", "float8", bare_float8="bias", prefix="model.diffusion_model.", **_OLD
    ),
    "FLUX.1, rotated": Published(flux, r"qkv|mlp|\.lin\.|linear\d", **_ROTATED),
    "FLUX.2 Klein, float8": Published(flux2, _BLOCKS, "float8", declared_in=("notes",), **_NEW),
    "FLUX.2, mixed float8": Published(flux2, r"mlp|linear\d", "float8", **_NEW),
    "FLUX.2 Klein, int8": Published(flux2, _BLOCKS, "int8", declared_in=("tensors",)),
    "FLUX.3, fp8r": Published(flux3, "^(content|single|early)", "float8", scale_shape=(-1,)),
    "FLUX.3, rotated": Published(
        flux3,
        _BLOCKS,
        extras=(("single_blocks.0.comfy_attention.config", _bytes(35)),),
        fuses_qkv=True,
        **_ROTATED,
    ),
    "Wan, scaled float8": Published(wan, ".", "float8", **_OLD),
    "Wan, rotated": Published(wan, _BLOCKS, "rotated", declared_in=("tensors", "notes")),
    "Qwen-Image-Edit, rotated": Published(
        qwen_image, _BLOCKS, extras=(("__index_timestep_zero__", torch.empty(0)),), **_ROTATED
    ),
    "Qwen-Image 2.1, rotated": Published(qwen_image_21, _BLOCKS, **_ROTATED),
    "Z-Image, scaled float8": Published(
        z_image, ".", "float8", (1,), "scale_weight", extras=(("scaled_fp8", torch.zeros(2, dtype=FLOAT8)),)
    ),
    "Z-Image, floats": Published(z_image, "^$", "floats", prefix="model.diffusion_model."),
    "Krea 2, rotated": Published(krea2, "^blocks", **_ROTATED),
    "Anima, float8": Published(anima, r"_proj|mlp\.layer", "float8", declared_in=("tensors", "notes"), **_NEW),
    "T5, bare float8": Published(t5, "^$", "float8", bare_float8="."),
    "T5, scaled float8": Published(t5, _T5_LAYERS, "float8", scale_name="scale_weight", extras=(_MARKER,)),
    "UMT5, scaled float8": Published(
        umt5, _T5_LAYERS, "float8", (), "scale_weight", extras=(_MARKER, ("spiece_model", _bytes(99)))
    ),
    "Qwen-Image's ControlNet, floats": Published(qwen_image_controlnet, "^$", "floats"),
    "Z-Image's ControlNet, floats": Published(z_image_controlnet, "^$", "floats"),
    "FLUX.2's VAE, floats": Published(flux2_vae, "^$", "floats"),
    "Qwen3-VL, floats": Published(qwen3_vl, "^$", "floats"),
    "CLIP, floats": Published(clip, "^$", "floats"),
    "Mistral, float8": Published(
        mistral, _BLOCKS, "float8", declared_in=("notes",), extras=(_MARKER, ("tekken_model", _bytes(99))), **_NEW
    ),
    "Qwen2.5-VL, scaled float8": Published(qwen25_vl, f"{_BLOCKS}|merger", "float8", **_OLD),
    "Qwen2.5-VL, rotated": Published(qwen25_vl, _BLOCKS, **_ROTATED),
    "Qwen3.5, rotated": Published(qwen35, f"{_BLOCKS}|embed_tokens|lm_head", **_ROTATED),
}
