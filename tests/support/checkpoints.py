"""Checkpoint files, written without qrepack."""

import json

import torch
from safetensors.torch import save_file

from .weights import assert_same_state


def write_json(path, value):
    path.write_text(json.dumps(value))
    return path


def write_weights(path, state, metadata=None):
    save_file({key: tensor.clone() for key, tensor in state.items()}, path, metadata)
    return path


def write_folder(folder, checkpoint, name="model.safetensors", map_name="quanto_qmap.json"):
    folder.mkdir(parents=True, exist_ok=True)
    if map_name:
        write_json(folder / map_name, checkpoint.map)
    if name.endswith((".pt", ".bin")):
        torch.save(checkpoint.state, folder / name)
    else:
        write_weights(folder / name, checkpoint.state)
    return folder


def write_shards(folder, checkpoint, stem="model", suffix="safetensors", index=None):
    """The parts of each weight go into different shards."""
    folder.mkdir(parents=True, exist_ok=True)
    weight_map = {}
    for number in range(3):
        name, shard = f"{stem}-0000{number + 1}-of-00003.{suffix}", dict(list(checkpoint.state.items())[number::3])
        torch.save(shard, folder / name) if suffix == "bin" else write_weights(folder / name, shard)
        weight_map |= dict.fromkeys(shard, name)
    write_json(folder / "quanto_qmap.json", checkpoint.map)
    return write_json(folder / (index or f"{stem}.{suffix}.index.json"), {"metadata": {}, "weight_map": weight_map})


def assert_holds(model, checkpoint):
    assert_same_state(model.state_dict(), checkpoint.state)
