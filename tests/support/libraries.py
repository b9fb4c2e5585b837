"""Small random models from transformers and diffusers."""

import pytest
import torch
import transformers
from diffusers import FluxTransformer2DModel, PixArtTransformer2DModel
from transformers import AutoModelForCausalLM, LlamaConfig

IS_VERSION_5 = not transformers.__version__.startswith("4.")


def tiny_llama():
    config = LlamaConfig(
        vocab_size=128,
        hidden_size=256,
        intermediate_size=384,
        num_hidden_layers=1,
        num_attention_heads=4,
        tie_word_embeddings=True,
    )
    return AutoModelForCausalLM.from_config(config, torch_dtype=torch.bfloat16)


def tiny_flux():
    model = FluxTransformer2DModel(
        in_channels=16,
        num_layers=1,
        num_single_layers=1,
        num_attention_heads=2,
        joint_attention_dim=256,
        pooled_projection_dim=32,
    )
    return model.bfloat16()


def tiny_pixart():
    return PixArtTransformer2DModel(
        num_attention_heads=2, attention_head_dim=24, num_layers=1, sample_size=8, cross_attention_dim=48
    )


def run_flux(model, device="cpu", seed=0):
    generator = torch.Generator().manual_seed(seed)

    def random(*shape):
        return torch.randn(shape, generator=generator).to(device, next(model.parameters()).dtype)

    return model(
        hidden_states=random(1, 4, 16),
        encoder_hidden_states=random(1, 3, 256),
        pooled_projections=random(1, 32),
        timestep=random(1),
        img_ids=random(4, 3),
        txt_ids=random(3, 3),
    ).sample


flux_output = torch.no_grad()(run_flux)


def from_hub(cls, name, **options):
    try:
        return cls.from_pretrained(name, **options)
    except OSError as error:
        return pytest.skip(f"{name} cannot be fetched: {error!s:.100}")


def seeded_llama(seed=0, **config):
    """A float32 model with an untied head."""
    torch.manual_seed(seed)
    sizes = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 2}
    return AutoModelForCausalLM.from_config(LlamaConfig(num_hidden_layers=1, **sizes | config)).eval()


def saved_to(folder, model, **options):
    model.save_pretrained(folder, **options)
    return folder


@torch.no_grad()
def logits_of(model):
    return model.eval()(torch.arange(3, 19)[None]).logits


def relative_error(found, expected):
    return float((found.double() - expected.double()).norm() / expected.double().norm())
