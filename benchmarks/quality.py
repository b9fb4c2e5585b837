"""The size and the KL divergence of SmolLM2-135M: plain, calibrated, and by llama.cpp if its programs are installed."""

from collections.abc import Iterator

import torch

import qrepack
from qrepack._bench.rows import Row

from . import Options, llama_cpp_quants
from .scoring import SMALL_LLAMA, Judge, figure, samples_for

_SIZES = ("90MB", "104MB", None)


def run(options: Options) -> Iterator[Row]:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    calibration, prose = samples_for(SMALL_LLAMA)
    judge = Judge(AutoModelForCausalLM.from_pretrained(SMALL_LLAMA, torch_dtype=torch.float32), prose)
    model = AutoModelForCausalLM.from_pretrained(SMALL_LLAMA, torch_dtype=torch.bfloat16)
    plain = judge(qrepack.from_pretrained(AutoModelForCausalLM, SMALL_LLAMA, weights="qint4"))

    def row(what: str, size: int, quantized: object) -> Row:
        found = judge(quantized)
        beside = f"plain qint4: {figure(plain)}"
        return Row(f"KL of {what}, {size / 1e6:.1f} MB", figure(found), beside, f"{found.mean / plain.mean:.3f}x")

    sources = [("floats", model, size) for size in _SIZES]
    sources.append(("qint8", qrepack.from_pretrained(AutoModelForCausalLM, SMALL_LLAMA, weights="qint8"), _SIZES[0]))
    for kind, source, size in sources:
        recipe = qrepack.calibrate(source, calibration, max_size=size)
        calibrated = qrepack.from_pretrained(AutoModelForCausalLM, SMALL_LLAMA, weights=recipe)
        limit = size or f"plain qint4's {recipe.plain_bytes / 1e6:.1f} MB"
        yield row(f"SmolLM2-135M, calibrated from {kind} for {limit}", recipe.bytes, calibrated)
    yield row("SmolLM2-135M in bfloat16", sum(weight.nbytes for weight in model.parameters()), model)
    if not llama_cpp_quants.is_installed():
        yield Row("llama.cpp is left out, since it needs llama-imatrix, llama-quantize and gguf", "", "", "")
        return
    for kind, nbytes, rounded in llama_cpp_quants.quantized_models(model, AutoTokenizer.from_pretrained(SMALL_LLAMA)):
        yield row(f"llama.cpp's {kind} with an importance matrix", nbytes, rounded)
