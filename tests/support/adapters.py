"""Small models with adapters whose values look trained, for each of PEFT's methods that is installed."""

import dataclasses

import peft
import pytest
import torch

from .libraries import seeded_llama

# BOFT would try to compile a CUDA kernel. Its failure leaves CXX set, and quanto then compiles its own code again.
peft.tuners.boft.layer.get_fbd_cuda = lambda: None

TARGETS = ["q_proj", "down_proj"]
_METHOD_OPTIONS = {
    "ADALORA": {"total_step": 10},
    "ADAMSS": {"r": 8, "num_subspaces": 2},
    "BEFT": {"target_modules": ["q_proj"]},
    "BOFT": {"boft_block_size": 4},
    "C3A": {"block_size": 16},
    "IA3": {"feedforward_modules": ["down_proj"]},
    "LN_TUNING": {"target_modules": ["input_layernorm"]},
    "MISS": {"r": 8},
    "BONE": {"r": 8},
    "OFT": {"oft_block_size": 8, "r": 0},
    "RANDLORA": {"r": 8, "randlora_alpha": 8},
    "TRAINABLE_TOKENS": {"target_modules": ["embed_tokens"], "token_indices": [3, 5]},
    "VBLORA": {"vector_length": 16, "num_vectors": 8},
}
_LORAS = {
    "dora": {"use_dora": True},
    "rslora": {"use_rslora": True},
    "pissa": {"init_lora_weights": "pissa"},
    "fast pissa": {"init_lora_weights": "pissa_niter_2"},
    "olora": {"init_lora_weights": "olora"},
    "orthogonal": {"init_lora_weights": "orthogonal"},
    "mica": {"init_lora_weights": "mica"},
    "kasa": {"kasa_config": {}},
    "tokens": {"trainable_token_indices": [3, 5]},
    "embeddings": {"target_modules": ["embed_tokens", "lm_head"]},
    "head": {"modules_to_save": ["lm_head"]},
    "biases": {"bias": "all"},
}
# These add virtual tokens or wrap other adapters, in place of wrapping single layers.
NOT_IN_LAYERS = ("PROMPT", "P_TUNING", "PREFIX", "CPT", "CARTRIDGE", "XLORA", "POLY", "SHADOW")
_INSTALLED = {kind.value: cls for kind, cls in peft.PEFT_TYPE_TO_CONFIG_MAPPING.items()}
_LEFT_OUT = (*NOT_IN_LAYERS, "GLORA")  # PEFT refuses GLoRA on any subclass of Linear.
METHODS = [*_LORAS, *(name for name in _INSTALLED if not any(word in name for word in _LEFT_OUT))]


def config_for(method, **options):
    if method == "ADAMSS":
        pytest.importorskip("sklearn")
    cls = _INSTALLED.get(method, peft.LoraConfig)
    options = {"target_modules": TARGETS} | (_LORAS | _METHOD_OPTIONS).get(method, {}) | options
    fields = {field.name for field in dataclasses.fields(cls)}
    if options.keys() - fields or (method == "mica" and not hasattr(peft.tuners.lora.LoraLayer, "mica_init")):
        pytest.skip("this PEFT lacks the method")
    return cls(**options)


def base_model(dtype=torch.float32, **config):
    """As after a load, the rotary buffers stay float32."""
    model = seeded_llama(attention_bias=True, **config)
    for parameter in model.parameters():
        parameter.data = parameter.data.to(dtype)
    return model


@torch.no_grad()
def nudge(model, step=0.05):
    """Move every trainable parameter, as training would."""
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.add_(torch.randn_like(parameter) * step)
    return model.eval()


def tuned(base, method="LORA", step=0.05, **options):
    return nudge(peft.get_peft_model(base, config_for(method, **options)), step)
