"""A random Qwen3-MoE of 2.2 GB in bf16: its size when quantized, the memory of that load, and its speed."""

import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import load_file

import qrepack
from qrepack._bench.meters import status_bytes
from qrepack._bench.rows import Row, size_beside, time_beside
from qrepack._bench.timing import in_new_process, seconds_of

from . import Options
from .language_model import prompt_and_decoding

_SIZES = {"hidden_size": 1024, "moe_intermediate_size": 768, "num_experts": 64, "num_experts_per_tok": 8}
_SIZES |= {"num_hidden_layers": 7, "num_attention_heads": 16, "num_key_value_heads": 4, "vocab_size": 8192}


def _write(folder: str) -> tuple[int, int]:
    """Save the float model, and return its size and that of one of its layers."""
    from transformers import AutoModelForCausalLM, Qwen3MoeConfig

    model = AutoModelForCausalLM.from_config(Qwen3MoeConfig(**_SIZES), torch_dtype=torch.bfloat16)
    model.save_pretrained(folder)
    return model.get_memory_footprint(), sum(tensor.nbytes for tensor in model.model.layers[0].parameters())


def _load(folder: str, qtype: str) -> tuple[float, int, int]:
    """Return the seconds of a load, the size of its model, and by how much it raised the peak of resident memory."""
    from transformers import Qwen3MoeForCausalLM

    load, before, models = qrepack.from_pretrained, status_bytes("VmRSS"), []
    seconds = seconds_of(lambda: models.append(load(Qwen3MoeForCausalLM, folder, weights=qtype)))
    return seconds, models[0].get_memory_footprint(), status_bytes("VmHWM") - before


def _copy(folder: str) -> list[torch.Tensor]:
    return [tensor.clone() for file in Path(folder).glob("*.safetensors") for tensor in load_file(file).values()]


def _seconds_to_copy(folder: str) -> float:
    return seconds_of(partial(_copy, folder))


def run(options: Options) -> Iterator[Row]:
    from transformers import AutoModelForCausalLM

    with tempfile.TemporaryDirectory() as folder:
        floats, layer = in_new_process(_write, folder)
        models = {"bf16": AutoModelForCausalLM.from_pretrained(folder, torch_dtype=torch.bfloat16)}
        for qtype in ("qint8", "qint4"):
            seconds, size, peak = sorted(in_new_process(_load, folder, qtype) for _ in range(3))[1]
            floor = sorted(in_new_process(_seconds_to_copy, folder) for _ in range(3))[1]
            yield size_beside(f"a mixture in {qtype}", size, "bf16", floats)
            yield size_beside(f"peak RSS growth of its load, {qtype}", peak, "quantized + a layer", size + layer)
            yield time_beside(f"from_pretrained(weights={qtype})", seconds, "reading and cloning", floor)
            models[qtype] = qrepack.from_pretrained(AutoModelForCausalLM, folder, weights=qtype)
        yield from prompt_and_decoding(models, "a mixture", 512, options.repeats)
