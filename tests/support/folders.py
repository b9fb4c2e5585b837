"""What users put into a model's folder, and how tests see whether it is still there."""

import json

import diffusers
import peft
import torch

import qrepack
from qrepack._cli.main import main

from .checkpoints import write_json


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def by_command(source, folder, overwrite=False):
    if main(["quantize", str(source), str(folder), "--weights", "qint8", *["--overwrite"] * overwrite]):
        raise qrepack.CheckpointError("overwrite")


def rename_shards(folder, pattern):
    """Give the shards other names than the libraries do, as other tools' checkpoints have."""
    index_file = folder / "model.safetensors.index.json"
    index = json.loads(index_file.read_text())
    shards = sorted(set(index["weight_map"].values()))
    names = {old: pattern.format(number=number, count=len(shards)) for number, old in enumerate(shards, start=1)}
    for old, new in names.items():
        (folder / old).replace(folder / new)
    index["weight_map"] = {key: names[old] for key, old in index["weight_map"].items()}
    write_json(index_file, index)


def with_lora(model, seed=0):
    """Add an adapter that changes the outputs far more than quantizing does."""
    torch.manual_seed(seed)
    config = peft.LoraConfig(r=4, target_modules=["v_proj", "up_proj"], init_lora_weights=False)
    return peft.get_peft_model(model, config).eval()


class RenamedPipeline(diffusers.DiffusionPipeline):
    """Its denoiser has another name than `latent_pipeline`'s, as FLUX's has beside Stable Diffusion's."""

    def __init__(self, vqvae, transformer, scheduler):
        self.register_modules(vqvae=vqvae, transformer=transformer, scheduler=scheduler)


def latent_pipeline(seed=0):
    torch.manual_seed(seed)
    sizes = {"block_out_channels": [8], "norm_num_groups": 2}
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "add_attention": False}
    unet = diffusers.UNet2DModel(layers_per_block=1, **sizes, **blocks)
    vqvae = diffusers.VQModel(mid_block_add_attention=False, **sizes)
    return diffusers.LDMPipeline(vqvae, unet, diffusers.DDIMScheduler(num_train_timesteps=100 + seed))
