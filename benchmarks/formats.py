"""Other formats and single files beside the same weights in a folder of quanto's, and `convert` beside a copy.

The contenders take turns in one process, after the imports, with their files in the page cache.
"""

import gc
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import save_file

import qrepack
from qrepack._bench.meters import peak_memory
from qrepack._bench.rows import Row, size_beside, time_beside
from qrepack._bench.timing import medians, seconds_of
from qrepack._runtime.devices import CPU

from . import Options

_Step = Callable[[], object]


def _random(shape: tuple[int, ...]) -> torch.Tensor:
    return (torch.randn(shape[-1]) / 50).bfloat16().expand(shape).contiguous()


def _seconds(step: _Step, leftover: Path | None = None) -> float:
    gc.collect()
    seconds = seconds_of(step)
    if leftover is not None:
        shutil.rmtree(leftover)
    return seconds


def _beside(what: str, ours: _Step, name: str, theirs: _Step, repeats: int, leftover: Path | None = None) -> Row:
    steps = {step: partial(_seconds, step, leftover) for step in (ours, theirs)}
    medians(steps, 1)
    times = medians(steps, repeats)
    return time_beside(what, times[ours], name, times[theirs])


def _copy(source: Path, folder: Path) -> None:
    """Flush the copy too, as a save does."""
    folder.mkdir()
    for file in [source] if source.is_file() else source.glob("*.safetensors"):
        with open(shutil.copyfile(file, folder / file.name), "r+b") as copy:
            os.fsync(copy.fileno())


def _conversion(what: str, source: Path, repeats: int, **options: object) -> Iterator[Row]:
    out = source.parent / "out"
    convert = partial(qrepack.convert, source, out / "one.safetensors" if options["to"] == "comfy" else out, **options)
    with peak_memory(CPU) as growth:
        _seconds(convert, out)
    yield _beside(f"convert, {what}", convert, "copy and flush", partial(_copy, source, out), repeats, out)
    if "host" in growth:
        size = sum(file.stat().st_size for file in ([source] if source.is_file() else source.iterdir()))
        yield size_beside(f"peak RSS growth of convert, {what}", growth["host"], "the source", size)


def _flux_rows(folder: Path, options: Options) -> Iterator[Row]:
    from diffusers import FluxTransformer2DModel

    from tests.support.single_files import flux_shapes

    double, single = (max(1, round(count * options.scale)) for count in (19, 38))
    config = {"_class_name": "FluxTransformer2DModel", "num_layers": double, "num_single_layers": single}
    floats, comfy = folder / "flux.safetensors", folder / "comfy.safetensors"
    save_file({key: _random(shape) for key, shape in flux_shapes(3072, double, single, 64, 4096, 768).items()}, floats)
    qrepack.convert(floats, folder / "float", to="float", config=config)
    qrepack.convert(floats, comfy, to="comfy", weights="qint8")
    qrepack.convert(comfy, folder / "quanto", config=config)
    qrepack.convert(comfy, folder / "original")
    load = partial(qrepack.from_pretrained, FluxTransformer2DModel, config=config)
    ours, theirs = (partial(load, source, weights="qint8") for source in (floats, folder / "float"))
    yield _beside("FLUX, one bf16 file, weights=qint8", ours, "its folder", theirs, options.repeats)
    ours, theirs = partial(load, comfy), partial(load, folder / "quanto")
    yield _beside("FLUX, ComfyUI's int8 file", ours, "quanto's folder", theirs, options.repeats)
    yield from _conversion("FLUX, comfy to quanto", comfy, options.repeats, to="quanto", config=config)
    yield from _conversion("FLUX, quanto to comfy", folder / "original", options.repeats, to="comfy")


def _llama_rows(folder: Path, options: Options) -> Iterator[Row]:
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"intermediate_size": 14336, "num_key_value_heads": 8, "vocab_size": round(128256 * options.scale)}
    config = LlamaConfig(num_hidden_layers=max(1, round(32 * options.scale)), **sizes)
    with torch.device("meta"):
        model = LlamaForCausalLM(config)
    model.load_state_dict({key: _random(tensor.shape) for key, tensor in model.state_dict().items()}, assign=True)
    model.save_pretrained(folder / "float")
    del model
    load, theirs, ours = partial(qrepack.from_pretrained, LlamaForCausalLM), folder / "compressed", folder / "quanto"
    for qtype in ("qint8", "qfloat8", "qint4"):
        qrepack.convert(folder / "float", theirs, to="compressed-tensors", weights=qtype, overwrite=True)
        qrepack.convert(theirs, ours)
        what = f"Llama, compressed-tensors in {qtype}"
        yield _beside(what, partial(load, theirs), "quanto's folder", partial(load, ours), options.repeats)
        yield from _conversion(f"Llama, {qtype} to compressed-tensors", ours, options.repeats, to="compressed-tensors")


def run(options: Options) -> Iterator[Row]:
    for rows in (_flux_rows, _llama_rows):
        with tempfile.TemporaryDirectory() as folder:
            yield from rows(Path(folder), options)
