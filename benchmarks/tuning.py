"""How much of a LoRA's gain in loss survives `merge_and_unload`, `save` and a reload, on the real SmolLM2.

It also measures the memory of `merge=`, and needs PEFT. The LoRA learns the prose of Python's own reference, and is
judged on other windows of it.
"""

import gc
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor, nn

import qrepack
from qrepack._bench.meters import checksums_of, peak_resident_bytes
from qrepack._bench.rows import Row, size_beside
from qrepack._bench.timing import in_new_process
from qrepack._runtime.memory import release_freed

from . import Options
from .language_model import HUB_MODEL

_STEPS, _JUDGED, _LENGTH = 32, 16, 64
_RANK, _LEARNING_RATE = 8, 3e-4


def _windows() -> Tensor:
    from transformers import AutoTokenizer

    text = " ".join(" ".join(topics.values()).split())
    tokens = AutoTokenizer.from_pretrained(HUB_MODEL)(text, return_tensors="pt", verbose=False).input_ids[0]
    windows = tokens[: len(tokens) // _LENGTH * _LENGTH].view(-1, _LENGTH)
    return windows[torch.randperm(len(windows), generator=torch.Generator().manual_seed(0))]


@torch.no_grad()
def _loss(model: nn.Module, windows: Tensor) -> float:
    batches = windows.split(4)
    return sum(float(model.eval()(batch, labels=batch).loss) for batch in batches) / len(batches)


def _trained(base: nn.Module, windows: Tensor) -> nn.Module:
    import peft

    torch.manual_seed(0)
    model = peft.get_peft_model(base, peft.LoraConfig(r=_RANK, lora_alpha=2 * _RANK, target_modules="all-linear"))
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=_LEARNING_RATE)
    for window in windows:
        model(window[None], labels=window[None]).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


def _loaded(source: str | Path = HUB_MODEL, **options: Any) -> Any:
    from transformers import AutoModelForCausalLM

    return qrepack.from_pretrained(AutoModelForCausalLM, source, **options)


def _gains(qtype: str, judged: Tensor, taught: Tensor, folder: Path) -> Iterator[Row]:
    base = _loaded(weights=qtype, dtype=torch.float32)
    before = _loss(base, judged)
    qrepack.save(base, folder / "base")
    model = _trained(base, taught)
    model.save_pretrained(folder / "adapter")
    trained = _loss(model, judged)
    losses = {}
    qrepack.save(model.merge_and_unload(), folder / "merged")
    losses["merged, saved and loaded"] = _loss(_loaded(folder / "merged"), judged)
    losses["merge= from the quantized base"] = _loss(_loaded(folder / "base", merge=folder / "adapter"), judged)
    losses["merge= from floats"] = _loss(_loaded(weights=qtype, dtype=torch.float32, merge=folder / "adapter"), judged)
    for way, loss in losses.items():
        kept = f"{(before - loss) / (before - trained):.1%} kept"
        yield Row(f"SmolLM2's loss, {qtype}, {way}", f"{loss:.3f}", f"the LoRA: {before:.3f} to {trained:.3f}", kept)


def _memory(qtype: str, adapter: Path) -> Row:
    """Measure one load in a new process, and check its codes against merging in float and then quantizing."""
    import peft
    from transformers import LlamaForCausalLM

    _loaded(weights=qtype, merge=adapter, device="meta")  # This imports all the code, and reads no weight.
    gc.collect()
    release_freed()  # Otherwise the load would reuse those pages without being charged for them.
    models = []
    peak = peak_resident_bytes(lambda: models.append(_loaded(weights=qtype, merge=adapter)))
    floats = peft.PeftModel.from_pretrained(LlamaForCausalLM.from_pretrained(HUB_MODEL, dtype="auto"), adapter)
    if checksums_of(models[0]) != checksums_of(qrepack.quantize(floats.merge_and_unload(), qtype)):
        raise RuntimeError(f"merge= gave other {qtype} codes than merging and then quantizing")
    size = models[0].get_memory_footprint() + (adapter / "adapter_model.safetensors").stat().st_size
    return size_beside(f"peak RSS growth of merge= to {qtype}, same codes", peak, "the model + the adapter", size)


def run(options: Options) -> Iterator[Row]:
    warnings.simplefilter("ignore", qrepack.QRepackWarning)
    judged, taught, _ = _windows().tensor_split([_JUDGED, _JUDGED + _STEPS])
    for qtype in ("qint4", "qint8", "qfloat8", "qint2"):
        with tempfile.TemporaryDirectory() as folder:
            yield from _gains(qtype, judged, taught, Path(folder))
            if qtype in ("qint4", "qint8"):
                yield in_new_process(_memory, qtype, Path(folder, "adapter"))
