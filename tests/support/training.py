"""LoRA training on small quantized models. As a script, it is the second process of a test."""

import sys
from pathlib import Path

import accelerate
import peft
import torch
from safetensors.torch import load_file, save_file
from torch import distributed, nn

import qrepack

from .libraries import run_flux, tiny_flux, tiny_llama

BUILDERS = {"flux": tiny_flux, "llama": tiny_llama}
TARGETS = {"flux": ["to_q", "to_v", "proj_mlp"], "llama": ["q_proj", "v_proj", "down_proj"]}


def with_adapters(model, kind, **options):
    config = peft.LoraConfig(r=4, lora_alpha=4, target_modules=TARGETS[kind], **options)
    if kind == "llama":
        return peft.get_peft_model(model, config)
    model.add_adapter(config)
    return model


def base_from(folder, kind):
    qrepack.load(model := BUILDERS[kind](), Path(folder, "base"))
    return model


def trainee(folder, kind, seed=0):
    torch.manual_seed(seed)
    model = with_adapters(base_from(folder, kind), kind)
    return model, torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-2)


def output(model, kind, seed=0):
    if kind == "flux":
        return run_flux(model, seed=seed)
    return model(torch.randint(128, (1, 6), generator=torch.Generator().manual_seed(seed))).logits


def train(model, optimizer, kind, steps):
    for step in steps:
        output(model, kind, step).float().square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


def adapters_of(model):
    return {key: tensor for key, tensor in model.state_dict().items() if "lora_" in key}


def resume(folder):
    """Steps 2 and 3 of every run that the test has left in the folder."""
    for run in Path(folder).glob("*/*/"):
        kind, way = run.parent.name, run.name
        if way == "base":
            continue
        model, optimizer = trainee(run.parent, kind, seed=1)
        if way == "accelerate":
            accelerator = accelerate.Accelerator(cpu=True)
            model, optimizer = accelerator.prepare(model, optimizer)
            accelerator.load_state(run)
        else:
            peft.set_peft_model_state_dict(model, load_file(run / "adapter.safetensors"))
            optimizer.load_state_dict(torch.load(run / "optimizer.pt"))
        train(model, optimizer, kind, [2, 3])
        torch.save(model.state_dict(), run / "resumed.pt")


def train_in_parallel(folder, rank):
    distributed.init_process_group("gloo", Path(folder, "store").as_uri(), rank=int(rank), world_size=2)
    for kind in BUILDERS:
        model, optimizer = trainee(Path(folder, kind), kind, seed=int(rank))
        parallel = nn.parallel.DistributedDataParallel(model)
        train(parallel, optimizer, kind, [int(rank), 2 + int(rank)])
        save_file(adapters_of(parallel), Path(folder, kind, f"adapter{rank}.safetensors"))
        torch.save((model.state_dict(), output(model, kind)), Path(folder, kind, f"whole{rank}.pt"))
    distributed.destroy_process_group()


if __name__ == "__main__":
    {"resume": resume, "parallel": train_in_parallel}[sys.argv[1]](*sys.argv[2:])
