"""Small models of diffusers, each with a state dict under its original names."""

import re

import diffusers
import torch


def renamed(state, names):
    for new, old in names.items():
        state = {re.sub(new, old, key): value for key, value in state.items()}
    return state


def wan():
    sizes = {"num_attention_heads": 8, "attention_head_dim": 32, "in_channels": 4, "out_channels": 4, "num_layers": 1}
    model = diffusers.WanTransformer3DModel(**sizes, text_dim=128, freq_dim=128, ffn_dim=128, rope_max_seq_len=32)
    names = {"attn1": "self_attn", "attn2": "cross_attn", r"\.to_([qkv])\.": r".\1.", "to_out.0": "o"}
    names |= {"ffn.net.0.proj": "ffn.0", "ffn.net.2": "ffn.2", r"\.norm2\.": ".norm3.", "proj_out": "head.head"}
    names |= {r"\.scale_shift_table": ".modulation", "scale_shift_table": "head.modulation"}
    names |= {"condition_embedder.time_proj": "time_projection.1"}
    names |= {rf"condition_embedder.(\w+)_embedder.linear_{n}": rf"\1_embedding.{2 * n - 2}" for n in (1, 2)}
    return model, renamed(model.state_dict(), names)


def flux_shapes(width, double, single, inputs=16, context=256, pooled=32):
    """Return the shapes of FLUX's tensors under their original names, where qkv is one matrix."""
    layers = {
        "img_in": (1, inputs),
        "txt_in": (1, context),
        "time_in.in_layer": (1, 256),
        "vector_in.in_layer": (1, pooled),
    }
    layers |= {
        "time_in.out_layer": (1, width),
        "vector_in.out_layer": (1, width),
        "final_layer.adaLN_modulation.1": (2, width),
    }
    norms = [f"single_blocks.{n}.norm" for n in range(single)]
    for block in (f"double_blocks.{n}.{side}" for n in range(double) for side in ("img", "txt")):
        layers |= {f"{block}_mod.lin": (6, width), f"{block}_attn.qkv": (3, width), f"{block}_attn.proj": (1, width)}
        layers |= {f"{block}_mlp.0": (4, width), f"{block}_mlp.2": (1, 4 * width)}
        norms.append(f"{block}_attn.norm")
    for block in (f"single_blocks.{n}" for n in range(single)):
        layers |= {
            f"{block}.modulation.lin": (3, width),
            f"{block}.linear1": (7, width),
            f"{block}.linear2": (1, 5 * width),
        }
    weights = {name: (count * width, k) for name, (count, k) in layers.items()} | {
        "final_layer.linear": (inputs, width)
    }
    shapes = {f"{norm}.{side}_norm.scale": (128,) for norm in norms for side in ("query", "key")}
    for name, shape in weights.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    return shapes


def flux():
    """diffusers' converter has FLUX's width as a constant, so this needs `narrow_flux_converter`."""
    sizes = {"num_layers": 1, "num_single_layers": 1, "num_attention_heads": 2, "in_channels": 16}
    model = diffusers.FluxTransformer2DModel(**sizes, joint_attention_dim=256, pooled_projection_dim=32)
    return model, {key: torch.randn(shape) / 20 for key, shape in flux_shapes(256, 1, 1).items()}


def narrow_flux_converter(monkeypatch):
    convert = diffusers.loaders.single_file_utils.convert_flux_transformer_checkpoint_to_diffusers
    constants = tuple(256 if constant == 3072 else constant for constant in convert.__code__.co_consts)
    monkeypatch.setattr(convert, "__code__", convert.__code__.replace(co_consts=constants))


def sdxl():
    model = diffusers.UNet2DConditionModel(
        block_out_channels=(32, 64),
        layers_per_block=2,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        attention_head_dim=(2, 4),
        use_linear_projection=True,
        addition_embed_type="text_time",
        addition_time_embed_dim=8,
        transformer_layers_per_block=(1, 2),
        projection_class_embeddings_input_dim=80,
        cross_attention_dim=64,
    )
    names = {r"(resnets\.\d)\.norm1": r"\1.in_layers.0", r"(resnets\.\d)\.norm2": r"\1.out_layers.0"}
    names |= {"conv1": "in_layers.2", "conv2": "out_layers.3", "time_emb_proj": "emb_layers.1"}
    names |= {
        "conv_shortcut": "skip_connection",
        "conv_in": "input_blocks.0.0",
        "conv_norm_out": "out.0",
        "conv_out": "out.2",
    }
    for n in (0, 1):
        names |= {
            f"time_embedding.linear_{n + 1}": f"time_embed.{2 * n}",
            f"add_embedding.linear_{n + 1}": f"label_emb.0.{2 * n}",
        }
        names[f"mid_block.resnets.{n}"] = f"middle_block.{2 * n}"
        for layer in range(3):
            for place, kind in enumerate(("resnets", "attentions")):
                names[f"down_blocks.{n}.{kind}.{layer}"] = f"input_blocks.{3 * n + layer + 1}.{place}"
                names[f"up_blocks.{n}.{kind}.{layer}"] = f"output_blocks.{3 * n + layer}.{place}"
    names |= {"mid_block.attentions.0": "middle_block.1", "down_blocks.0.downsamplers.0.conv": "input_blocks.3.0.op"}
    names |= {"up_blocks.0.upsamplers.0": "output_blocks.2.2", "^": "model.diffusion_model."}
    return model, renamed(model.state_dict(), names) | {"first_stage_model.quant_conv.bias": torch.ones(8)}
