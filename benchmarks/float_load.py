"""Quantizing a FLUX-shaped bf16 checkpoint while loading it, with qrepack and its peers, each time in a new process.

transformers and torchao are optional: `pip install '.[peers]'`.
"""

import tempfile
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from math import prod
from pathlib import Path

import torch
from torch import nn

from qrepack._bench import presets, steps
from qrepack._bench.measure import Settings, measure
from qrepack._bench.rows import Row, faster_than, size_beside, time_beside
from qrepack._bench.steps import Prepared, Task
from qrepack._bench.stock import compile_unpacking
from qrepack._bench.subject import Subject
from qrepack._runtime.devices import CPU
from qrepack._weight.scheme import QTYPE_NAMES

from . import Options, memory

_TIME_LIMIT = 120
_QTYPES = {"qint8": "int8", "qfloat8": "float8", "qint4": "int4"}  # With transformers' names.


def _require_quantized(model: nn.Module, task: Task) -> nn.Module:
    """Raises if a peer skipped a layer, which would flatter its time."""
    weights = {name: model.get_submodule(name).weight for name in task.subject.layers}
    if skipped := [name for name, weight in weights.items() if type(weight) is nn.Parameter or weight.is_meta]:
        raise RuntimeError(f"{skipped[0]} was not quantized")
    return model


def _quanto_config(task: Task, weights: str) -> Prepared:
    from transformers import PretrainedConfig, PreTrainedModel, QuantoConfig

    class Flux(PreTrainedModel):
        config_class = PretrainedConfig

        def __init__(self, config: PretrainedConfig) -> None:
            super().__init__(config)
            self._modules.update(task.subject.skeleton()._modules)
            self.post_init()

    compile_unpacking(task.device, task.subject.qtypes())
    quantization = QuantoConfig(weights, modules_to_not_convert=[])
    options = {"config": PretrainedConfig(), "quantization_config": quantization, "dtype": torch.bfloat16}
    return lambda: _require_quantized(Flux.from_pretrained(task.subject.entry.parent, **options), task), {}


def _torchao(task: Task) -> Prepared:
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    model = task.subject.skeleton()

    def load() -> None:
        model.load_state_dict(steps.read_files(task.subject.files), assign=True)
        quantize_(model, Int8WeightOnlyConfig())
        _require_quantized(model, task)

    return load, {}


def _least_memory(subject: Subject) -> int:
    """Returns the size of the quantized model and of its largest float layer."""
    with torch.device("meta"):
        parts = [part for layer in subject.layers.values() for part in presets.random_layer("", layer).values()]
    largest = max(prod(layer.shape) * layer.dtype.itemsize for layer in subject.layers.values())
    return sum(part.nbytes for part in (*parts, *subject.tensors.values())) + largest


def _rows(subject: Subject, qtype: str, settings: Settings) -> Iterator[Row]:
    contenders = dict(steps.STEPS["quantize"])
    if find_spec("transformers"):
        contenders["QuantoConfig"] = partial(_quanto_config, weights=_QTYPES[qtype])
    if find_spec("torchao") and qtype == "qint8":
        contenders["torchao"] = _torchao
    results = measure(subject, "quantize", {n: partial(memory.at_hand, s) for n, s in contenders.items()}, settings)
    ours, floor = results.pop("qrepack"), results.pop("floor")
    what = f"load(weights={qtype}), {subject.nbytes / 1e9:.2f} GB of bf16"
    yield time_beside(what, ours.median, "reading and cloning", floor.median)
    for name, peer in results.items():
        yield (
            Row(what, "", f"{name}: {peer.failure}", "")
            if peer.failure
            else faster_than(what, ours.median, name, peer.median)
        )
    if peak := ours.peak_bytes.get("host"):
        peers = {name: peer.peak_bytes["host"] for name, peer in results.items() if not peer.failure}
        for name, size in {"quantized + a layer": _least_memory(subject), **peers}.items():
            yield size_beside(f"peak RSS growth of load(weights={qtype})", peak, name, size)


def run(options: Options) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        floats = presets.generate("flux", options.scale, "qint8", Path(folder), is_float=True)
        settings = Settings(CPU, options.repeats, _TIME_LIMIT, True, Path(folder))
        for qtype in _QTYPES:
            layers = {name: layer._replace(qtype=QTYPE_NAMES[qtype]) for name, layer in floats.layers.items()}
            yield from _rows(replace(floats, layers=layers), qtype, settings)
