"""A real model from the hub, for `qrepack bench` without arguments."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch
from optimum import quanto

from .._errors import QRepackError
from .._files.sources import Source
from .._load.pretrained import from_pretrained
from .._matmul.preference import use_matmul
from .._save.save import save
from .._weight.scheme import Weights
from .floats import from_float_checkpoint
from .subject import Subject, from_checkpoint

HUB_MODEL = "google/flan-t5-base"
_PROMPT = "Translate to German: The house is wonderful."


@torch.no_grad()
def prepare(name: str, qtype: Weights, folder: Path, quanto_runs: Callable[[], bool] = lambda: True) -> Subject | None:
    """Quantize and save the model, and show that it runs. If it cannot be fetched, say why and return None."""
    try:
        from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

        print(f"Fetching {name} ...", flush=True)
        model = AutoModelForSeq2SeqLM.from_pretrained(name).to(torch.bfloat16)
        tokenizer = AutoTokenizer.from_pretrained(name)
    except (ImportError, OSError) as error:
        why = "the hub is offline or out of reach" if isinstance(error, OSError) else "run `pip install transformers`"
        print(f"Using a generated model in place of {name}: {why} ({' '.join(str(error).split()):.120}).")
        return None
    print(f"Quantizing it to {qtype}/bf16 ...", flush=True)
    model.save_pretrained(floats := folder / "float")
    save(ours := from_pretrained(type(model), floats, weights=qtype, include="*"), folder)  # This is quanto's choice.
    prompt = tokenizer(_PROMPT, return_tensors="pt").input_ids
    answer = tokenizer.decode(ours.generate(prompt, max_new_tokens=20)[0], skip_special_tokens=True)
    verdict = "Quantized by qrepack, it runs"
    if quanto_runs():
        quanto.quantize(model, weights=qtype)
        model.load_state_dict(ours.state_dict())
        with use_matmul("quanto"):
            outputs = [each(input_ids=prompt, decoder_input_ids=prompt).logits for each in (ours, model)]
        if not torch.equal(*outputs):
            raise QRepackError("The model's outputs differ between quanto and qrepack. Please report this.")
        verdict = "Reloaded by quanto and run on quanto's matmuls, its outputs are bit-identical"
    print(f"{verdict}: {_PROMPT!r} -> {answer!r}")
    source = from_float_checkpoint(Source(floats).locate(), qtype)
    return replace(from_checkpoint(Source(folder).locate()), name=f"{name}, {qtype}", floats=source)
