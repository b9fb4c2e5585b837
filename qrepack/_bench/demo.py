"""A real model from the hub, for `qrepack bench` without arguments."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from optimum import quanto
from safetensors.torch import load_file, save_file

from .._checkpoint.file_names import QUANTO_MAP
from .._checkpoint.json_files import write_json
from .._checkpoint.load import load
from .._checkpoint.location import locate
from .._errors import QRepackError
from .._integrations.optimizations import disable_optimizations
from .subject import Subject, from_checkpoint

HUB_MODEL = "google/flan-t5-base"
_PROMPT = "Translate to German: The house is wonderful."


def prepare(name: str, qtype: str, folder: Path) -> Subject | None:
    """Quantizes and saves the model, and shows that it runs. None, after saying why, if it cannot be had."""
    try:
        from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

        print(f"Fetching {name} ...", flush=True)
        model = AutoModelForSeq2SeqLM.from_pretrained(name).to(torch.bfloat16)
        tokenizer = AutoTokenizer.from_pretrained(name)
    except (ImportError, OSError) as error:
        detail = str(error).strip().partition("\n")[0]
        reason = (
            "run `pip install transformers`" if isinstance(error, ImportError) else "the hub is offline or out of reach"
        )
        print(f"Using a generated model in place of {name}: {reason} ({detail}).")
        return None
    print(f"Quantizing it to {qtype}/bf16 ...", flush=True)
    quanto.quantize(model, weights=qtype)
    with disable_optimizations():
        quanto.freeze(model)
    # quanto needs a tied tensor under each of its names, and safetensors refuses shared memory.
    save_file({key: value.clone() for key, value in model.state_dict().items()}, path := folder / "model.safetensors")
    write_json(folder / QUANTO_MAP, quantization_map := quanto.quantization_map(model))
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(folder)

    with torch.device("meta"):
        ours, theirs = (AutoModelForSeq2SeqLM.from_config(model.config).to(torch.bfloat16).eval() for _ in range(2))
    load(ours, path)
    quanto.requantize(theirs, load_file(path), quantization_map, torch.device("cpu"))
    print(_compare(ours, theirs, tokenizer))
    return replace(from_checkpoint(locate(path)), name=f"{name}, {qtype}")


@torch.no_grad()
def _compare(ours: Any, theirs: Any, tokenizer: Any) -> str:
    prompt = tokenizer(_PROMPT, return_tensors="pt").input_ids
    if not torch.equal(*(model(input_ids=prompt, decoder_input_ids=prompt).logits for model in (ours, theirs))):
        raise QRepackError("The model's outputs differ between quanto and qrepack. Please report this.")
    answer = tokenizer.decode(ours.generate(prompt, max_new_tokens=20)[0], skip_special_tokens=True)
    return f"Reloaded by quanto and by qrepack, its outputs are bit-identical: {_PROMPT!r} -> {answer!r}"
