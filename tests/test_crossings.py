"""Every producer meets every consumer, with passes drawn from a seed, and the result is compared with the float model.

A new way in or out joins `PRODUCERS` or `CONSUMERS`, and a new pass joins `draw_passes`. QREPACK_CROSSINGS=20 plays
each pair with that many seeds.
"""

import os
import random
import shutil
from copy import deepcopy
from functools import cache, partial
from typing import NamedTuple

import peft
import pytest
import torch
from optimum import quanto
from safetensors.torch import load_file

import qrepack
from qrepack._cli.main import main
from tests.support import architectures, single_files
from tests.support.checkpoints import write_json, write_weights
from tests.support.foreign_files import comfy_state, write_compressed, write_gguf
from tests.support.libraries import relative_error

SEEDS = range(int(os.environ.get("QREPACK_CROSSINGS", "1")))
# This is the most that one rounding moves a random weight, as a share of its norm.
ROUNDING = {None: 0.0, "qint8": 0.012, "qfloat8": 0.04, "qint4": 0.12, "float16": 0.002, "bfloat16": 0.012}


class Subject(NamedTuple):
    """A float model, with a layer that every choice quantizes, one that patterns spare and one with an adapter."""

    model: torch.nn.Module
    chosen: str
    spared: str
    merged: str

    @property
    def is_denoiser(self):
        return "Wan" in type(self.model).__name__


_LLAMA = "model.layers.0.self_attn.v_proj", "model.layers.1.self_attn.o_proj", "model.layers.1.self_attn.q_proj"
LAYERS = {
    "llama": _LLAMA,
    "mixtral": _LLAMA,
    "t5": [f"decoder.block.1.layer.0.SelfAttention.{name}" for name in "voq"],
    "gpt2": ("transformer.h.0.attn.c_attn", "transformer.h.1.mlp.c_proj", "transformer.h.1.mlp.c_fc"),
    "wan": ("blocks.0.attn1.to_v", "blocks.0.ffn.net.2", "blocks.0.attn2.to_k"),
}


@cache
def subject_named(name):
    torch.manual_seed(0)
    model = single_files.wan()[0].eval() if name == "wan" else architectures.build(name)
    return Subject(model, *LAYERS[name])


class Source(NamedTuple):
    path: object
    qtype: str | None = None  # This is how coarse its weights are.
    is_quantos: bool = False
    is_exact: bool = True  # Whether its codes can be kept as they are.
    config: object = None


def matrices_in(state):
    return [key[:-7] for key, value in state.items() if key.endswith(".weight") and value.ndim == 2 and "." in key[:-7]]


def block_layers(state):
    return [name for name in matrices_in(state) if "layers." in name or "blocks." in name]


def floats(subject, folder, **options):
    subject.model.save_pretrained(folder, **options)
    return Source(folder)


def pickled_floats(subject, folder):
    floats(subject, folder)
    (file,) = folder.glob("*.safetensors")
    torch.save(
        load_file(file), folder / ("diffusion_pytorch_model.bin" if subject.is_denoiser else "pytorch_model.bin")
    )
    file.unlink()
    return Source(folder)


def own_tensors(subject, folder, qtype):
    qrepack.save(qrepack.quantize(deepcopy(subject.model), qtype), folder, max_shard_size="100KB")
    return Source(folder, qtype, is_quantos=True)


def by_stock_quanto(subject, folder):
    floats(subject, folder)
    (file,) = folder.glob("*.safetensors")
    model = deepcopy(subject.model)
    quanto.quantize(model, quanto.qint8, exclude="lm_head")
    quanto.freeze(model)
    write_weights(file, model.state_dict())
    write_json(folder / "quanto_qmap.json", quanto.quantization_map(model))
    return Source(folder, "qint8", is_quantos=True)


def by_compressed_tensors(subject, folder, qtype):
    scheme = {"num_bits": 8, "strategy": "channel"}
    if qtype == "qint4":
        scheme = {"num_bits": 4, "strategy": "group", "group_size": 32, "symmetric": False}
    write_compressed(folder, deepcopy(subject.model), scheme)
    return Source(folder, qtype)


def original_state(subject, folder):
    floats(subject, folder / "config")
    torch.manual_seed(0)
    return single_files.wan()[1]


def single_file(subject, folder, kind=None, others=None):
    state = original_state(subject, folder)
    if kind is not None:
        state, _ = comfy_state(state, block_layers(state), kind)
    if others is not None:
        state = {f"model.diffusion_model.{key}": value for key, value in state.items()} | others
    qtype = {None: None, "int8 by row": "qint8", "e4m3": "qfloat8"}[kind]
    return Source(write_weights(folder / "wan.safetensors", state), qtype, config=folder / "config")


def bundle(subject, folder):
    encoder = {"text_encoders.t5xxl.transformer.q.weight": torch.ones(8, 8).to(torch.float8_e4m3fn)}
    vae = {"vae.decoder.conv_in.weight": torch.ones(1024, 1024, dtype=torch.float16)}
    return single_file(subject, folder, others=encoder | vae)


def gguf(subject, folder):
    state = original_state(subject, folder)
    write_gguf(folder / "wan.gguf", state, block_layers(state))
    return Source(folder / "wan.gguf", "qint8", is_exact=False, config=folder / "config")


EVERY_MODEL = list(LAYERS)
# Each producer has the models that it can write.
PRODUCERS = {
    "floats": (floats, EVERY_MODEL),
    "float shards": (partial(floats, max_shard_size="100KB"), EVERY_MODEL),
    "pickled floats": (pickled_floats, EVERY_MODEL),
    "own qint8": (partial(own_tensors, qtype="qint8"), EVERY_MODEL),
    "own qint4": (partial(own_tensors, qtype="qint4"), EVERY_MODEL),
    "own qfloat8": (partial(own_tensors, qtype="qfloat8"), EVERY_MODEL),
    "stock quanto": (by_stock_quanto, ["llama", "t5", "wan"]),
    "compressed qint8": (partial(by_compressed_tensors, qtype="qint8"), ["llama"]),
    "compressed qint4": (partial(by_compressed_tensors, qtype="qint4"), ["llama"]),
    "single file": (single_file, ["wan"]),
    "comfy int8": (partial(single_file, kind="int8 by row"), ["wan"]),
    "comfy float8": (partial(single_file, kind="e4m3"), ["wan"]),
    "bundle": (bundle, ["wan"]),
    "gguf": (gguf, ["wan"]),
}


def config_of(source):
    return {} if source.config is None else {"config": source.config}


def from_pretrained(subject, source, passes, out, **options):
    return qrepack.from_pretrained(type(subject.model), source.path, **config_of(source), **passes, **options)


def load(subject, source, passes, out):
    model = deepcopy(subject.model)
    for parameter in model.parameters():
        parameter.data.fill_(torch.nan)
    qrepack.load(model, source.path, **passes)
    return model


def requantize(subject, source, passes, out):
    loaded = from_pretrained(subject, source, passes, out)
    with torch.device("meta"):
        config = subject.model.config
        model = type(subject.model).from_config(config) if subject.is_denoiser else type(subject.model)(config)
    qrepack.requantize(model, loaded.state_dict(), quanto.quantization_map(loaded))
    return model.eval()


def reopened(subject, out, **options):
    assert main(["verify", str(out)]) == 0
    return qrepack.from_pretrained(type(subject.model), out, **options)


def save(subject, source, passes, out):
    qrepack.save(from_pretrained(subject, source, passes, out, mmap=True), out)
    return reopened(subject, out)


def to_quanto(subject, source, passes, out):
    qrepack.convert(source.path, out, **config_of(source), **passes)
    return reopened(subject, out)


def to_floats(subject, source, passes, out):
    qrepack.convert(source.path, out, to="float", **config_of(source), **passes)
    return type(subject.model).from_pretrained(out, torch_dtype=getattr(torch, passes.get("dtype", "float32")))


def to_compressed_tensors(subject, source, passes, out):
    qrepack.convert(source.path, out, to="compressed-tensors", **passes)
    return reopened(subject, out)


def to_comfy(subject, source, passes, out):
    file = out / "wan.safetensors"
    qrepack.convert(source.path, file, to="comfy", **passes)
    return reopened(subject, file, **config_of(source))


# Each consumer has the models that it takes, and the qtypes.
ANY_QTYPE = ["qint8", "qint4", "qfloat8"]
CONSUMERS = {
    "from_pretrained": (from_pretrained, EVERY_MODEL, ANY_QTYPE),
    "mapped": (partial(from_pretrained, mmap=True), EVERY_MODEL, ANY_QTYPE),
    "load": (load, EVERY_MODEL, ANY_QTYPE),
    "requantize": (requantize, EVERY_MODEL, ANY_QTYPE),
    "save": (save, EVERY_MODEL, ANY_QTYPE),
    "to quanto": (to_quanto, EVERY_MODEL, ANY_QTYPE),
    "to floats": (to_floats, EVERY_MODEL, []),
    "to compressed-tensors": (to_compressed_tensors, ["llama", "mixtral"], ANY_QTYPE),
    "to comfy": (to_comfy, ["wan"], ["qint8"]),
}
# ComfyUI reads only files with the original names.
HAS_ORIGINAL_NAMES = ["single file", "comfy int8", "comfy float8", "bundle", "gguf"]


def models_for(producer, consumer):
    if consumer == "to comfy" and producer not in HAS_ORIGINAL_NAMES:
        return []
    if consumer == "to compressed-tensors" and producer.startswith("own"):
        return ["llama"]  # Experts that qrepack saved quantized are refused.
    return [name for name in PRODUCERS[producer][1] if name in CONSUMERS[consumer][1]]


def draw_passes(draw, subject, source, consumer):
    passes = {}
    if draw.random() < 0.5:
        passes["dtype"] = draw.choice(["bfloat16", "float16"])
    qtypes = CONSUMERS[consumer][2]
    if consumer == "to compressed-tensors" and "Mixtral" in type(subject.model).__name__:
        qtypes = ["qint8", "qint4"]  # vLLM has no float8 experts.
    is_conversion = consumer.startswith("to ")
    if not qtypes or (source.is_quantos and not is_conversion):  # A load never quantizes quanto's weights again.
        return passes
    # compressed-tensors has no form for quanto's shifts.
    has_shifts = source.is_quantos and source.qtype == "qint4" and consumer == "to compressed-tensors"
    if source.qtype not in qtypes or not source.is_exact or has_shifts or draw.random() < 0.5:
        passes["weights"] = draw.choice(qtypes)
        if passes["weights"] == "qint4" and draw.random() < 0.5:
            passes["group_size"] = 32
        if draw.random() < 0.4 and consumer != "to comfy":
            passes["exclude"] = subject.spared
        elif draw.random() < 0.4 and consumer != "to comfy":
            passes["weights"] = {subject.spared: "qint8", "*": passes["weights"]}
    return passes


def with_merged_adapter(subject, folder):
    """Save a LoRA that changes a layer far more than quantizing does, and return the subject with that change."""
    torch.manual_seed(2)
    is_conv1d = hasattr(subject.model.get_submodule(subject.merged), "nf")
    config = peft.LoraConfig(r=2, target_modules=[subject.merged], init_lora_weights=False, fan_in_fan_out=is_conv1d)
    adapted = peft.get_peft_model(deepcopy(subject.model), config)
    adapted.save_pretrained(folder)
    return subject._replace(model=adapted.merge_and_unload())


@pytest.fixture(scope="module")
def source_of(tmp_path_factory):
    root = tmp_path_factory.mktemp("sources")

    @cache
    def make(producer, name):
        folder = root / f"{producer} {name}"
        folder.mkdir()
        return PRODUCERS[producer][0](subject_named(name), folder)

    yield make
    shutil.rmtree(root)


def values_of(model, key):
    found = architectures.dequantized(model, key)
    return model.get_parameter(key) if found is None else found


def run(subject, model):
    if not subject.is_denoiser:
        return architectures.output_of(model, torch.float32)
    torch.manual_seed(1)
    dtype = model.patch_embedding.weight.dtype
    return model(torch.randn(1, 4, 2, 8, 8).to(dtype), torch.tensor([500]), torch.randn(1, 4, 128).to(dtype)).sample


output_of = torch.no_grad()(run)


def assert_close_to_the_float_model(subject, found, tolerance):
    """The weights must be the float model's, and the model must compute what those weights compute as floats."""
    twin = deepcopy(subject.model)
    for key, parameter in twin.named_parameters():
        values = values_of(found, key).detach()
        assert (values - parameter).norm() <= tolerance * parameter.norm(), key
        parameter.data = values.float()
    assert relative_error(output_of(subject, found), output_of(subject, twin)) < 0.03 + tolerance


def qtype_of(model, layer):
    return getattr(getattr(model.get_submodule(layer).weight, "qtype", None), "name", None)


@pytest.mark.filterwarnings("ignore:A merge turns")
@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(
    ("producer", "consumer"), [(one, other) for one in PRODUCERS for other in CONSUMERS if models_for(one, other)]
)
def test_a_crossing(tmp_path, source_of, producer, consumer, seed):
    draw = random.Random(f"{producer} {consumer} {seed}")
    name = draw.choice(models_for(producer, consumer))
    subject = subject_named(name)
    source = source_of(producer, name)
    passes = draw_passes(draw, subject, source, consumer)
    asked = passes.get("weights")
    has_patterns = isinstance(asked, dict)
    asked = asked["*"] if has_patterns else asked
    expected = subject
    # An adapter has the model's names, which ComfyUI's file lacks. Rounding to qint4 twice would lose it.
    if draw.random() < 0.3 and consumer != "to comfy" and not source.qtype == asked == "qint4":
        passes["merge"] = tmp_path / "adapter"
        expected = with_merged_adapter(subject, passes["merge"])
    print(name, passes)

    found = CONSUMERS[consumer][0](subject, source, passes, tmp_path / "out")

    roundings = source.qtype, asked, passes.get("dtype"), "qint8" if "merge" in passes else None
    assert_close_to_the_float_model(expected, found, sum(ROUNDING[rounding] for rounding in roundings))
    qtype = quanto.qtypes[asked or source.qtype].name if CONSUMERS[consumer][2] else None
    assert qtype_of(found, subject.chosen) == qtype
    assert qtype_of(found, subject.spared) == (None if "exclude" in passes else "qint8" if has_patterns else qtype)
    if "group_size" in passes:
        assert qrepack.PackedWeight.from_quanto(found.get_submodule(subject.chosen).weight).group_size == 32
    assert found.get_submodule(subject.chosen).weight.dtype == getattr(torch, passes.get("dtype", "float32"))


@cache
def recipe_for(name):
    subject = subject_named(name)
    return qrepack.calibrate(subject.model, partial(run, subject), weights="qint4")


@pytest.mark.parametrize("consumer", ["from_pretrained", "load", "requantize", "save", "to quanto"])
@pytest.mark.parametrize(
    ("producer", "name"),
    [("floats", "gpt2"), ("float shards", "mixtral"), ("pickled floats", "t5"), ("bundle", "wan")],
)
def test_a_recipe_gives_one_model_on_every_way(tmp_path, source_of, producer, name, consumer):
    subject, recipe = subject_named(name), recipe_for(name)
    expected = qrepack.quantize(deepcopy(subject.model), recipe)

    found = CONSUMERS[consumer][0](subject, source_of(producer, name), {"weights": recipe}, tmp_path / "out")

    assert qtype_of(found, subject.chosen) in ("qint4", "qint8")
    for key, _ in subject.model.named_parameters():
        assert torch.equal(values_of(found, key), values_of(expected, key)), key
    assert relative_error(output_of(subject, found), output_of(subject, subject.model)) < 3 * ROUNDING["qint4"]
