"""Each export to compressed-tensors is refused, or loads in transformers and follows vLLM's rules for targets.

With QREPACK_SWEEP=all, as `make test-architectures` sets it, it takes every architecture that can be built small.
"""

import json
import os
import re

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

import qrepack
from tests.support import architectures
from tests.support.libraries import IS_VERSION_5, relative_error

pytest.importorskip("compressed_tensors")
pytestmark = pytest.mark.skipif(not IS_VERSION_5, reason="transformers 4.54 cannot load with this compressed-tensors")

IS_FULL = os.environ.get("QREPACK_SWEEP") == "all"
QTYPES = ("qint8", "qfloat8", "qint4")
CHOSEN = {
    "llama": QTYPES,
    "mixtral": QTYPES,
    "t5": ("qint8", "qfloat8"),
    "deepseek_v3": ("qint4",),
    **dict.fromkeys(("gpt_oss", "granitemoe", "llama4_text", "gemma3", "qwen2_5_vl", "bert"), ("qint8",)),
}
REFUSED = {("mixtral", "qfloat8"): "float8 experts", ("t5", "qint8"): "'qfloat8'", ("llama4_text", "qint8"): "fused"}
if IS_FULL:
    CASES = [(name, qtype) for name in sorted(transformers.CONFIG_MAPPING.keys()) for qtype in QTYPES]
else:
    CASES = [(name, qtype) for name, qtypes in CHOSEN.items() for qtype in qtypes]


def matches(name, patterns):
    return any(re.match(pattern[3:], name) if pattern.startswith("re:") else pattern == name for pattern in patterns)


def vllm_scheme(settings, name, is_head=False):
    """The arguments that vLLM finds for a layer, or None if it builds a float one."""
    if matches(name, settings["ignore"]):
        return None
    groups = settings["config_groups"].values()
    by_name = [group for group in groups if matches(name, group["targets"])]
    by_class = [group for group in groups if "Linear" in group["targets"] and not is_head]
    return next((group["weights"] for group in by_name + by_class), None)


def assert_vllm_agrees(folder):
    settings = json.loads((folder / "config.json").read_text())["quantization_config"]
    state = load_file(folder / "model.safetensors")
    joined = {}
    for key, tensor in state.items():
        layer, _, name = key.rpartition(".")
        if tensor.ndim == 3 and re.search(r"experts\.|_moe\.", key):
            assert vllm_scheme(settings, f"{layer.rpartition('.')[0]}.experts.0.gate_proj") is None, key
        if tensor.ndim != 2 or len(tensor) == 1 or name not in ("weight", "weight_packed"):
            continue
        scheme = vllm_scheme(settings, layer, is_head=layer.endswith("lm_head"))
        assert (scheme is not None) == (f"{layer}.weight_scale" in state), key
        assert (scheme is not None and not scheme["symmetric"]) == (f"{layer}.weight_zero_point" in state), key
        module = re.sub(r"\.experts\.\d+\..*", ".experts", layer)
        module = re.sub(r"\.(gate|up)_proj$", ".gate_up_proj", re.sub(r"\.[qkv]_proj$", ".qkv_proj", module))
        assert joined.setdefault(module, scheme) == scheme, key


def assert_transformers_loads(model, folder, tolerance):
    theirs, info = type(model).from_pretrained(folder, output_loading_info=True)
    assert not any(info.values()), info
    try:
        assert architectures.output_of(model, torch.float32).isfinite().all()
    except Exception:
        if not IS_FULL:
            raise
        if hasattr(theirs, "hf_quantizer"):  # An encoder-decoder may have been decompressed as it loaded.
            theirs.hf_quantizer.compressor.decompress_model(theirs)
    else:
        assert architectures.output_of(theirs, torch.float32).isfinite().all()  # The first call decompresses it.
    found = dict(theirs.named_parameters(remove_duplicate=False))
    for key, expected in model.named_parameters():
        assert not expected.any() or relative_error(found[key].detach(), expected.detach()) < tolerance, key
    return theirs


def small_model(name, folder):
    try:
        (model := architectures.build(name)).save_pretrained(folder)
        model, info = type(model).from_pretrained(folder, output_loading_info=True)
        assert not any(info.values())
    except Exception as problem:
        if name in CHOSEN:
            raise
        pytest.skip(f"it cannot be built small: {problem!r:.80}")
    return model


@pytest.mark.parametrize(("name", "qtype"), CASES)
def test_an_export_loads_or_is_refused(tmp_path, name, qtype):
    model = small_model(name, tmp_path / "float")
    refusal = ""
    try:
        report = qrepack.convert(tmp_path / "float", tmp_path / "out", to="compressed-tensors", weights=qtype)
    except qrepack.QRepackError as problem:
        refusal = str(problem)
    if qtype in CHOSEN.get(name, ()):
        assert REFUSED[name, qtype] in refusal if (name, qtype) in REFUSED else not refusal
    if refusal:
        assert not (tmp_path / "out").exists()
        return
    assert_vllm_agrees(tmp_path / "out")
    assert_transformers_loads(model, tmp_path / "out", tolerance=report.largest_added_error * 1.01)


def export_of(name, tmp_path, **options):
    model = small_model(name, tmp_path / "float")
    report = qrepack.convert(tmp_path / "float", tmp_path / "out", to="compressed-tensors", **options)
    assert_vllm_agrees(tmp_path / "out")
    assert_transformers_loads(model, tmp_path / "out", tolerance=report.largest_added_error * 1.01)
    return report


def test_layers_that_vllm_joins_stay_floats_together(tmp_path):
    report = export_of("llama", tmp_path, weights="qint8", exclude="*.0.self_attn.v_proj")
    assert [layer for layer in report.layouts if layer.endswith("q_proj")] == ["model.layers.1.self_attn.q_proj"]
    assert "vLLM joins" in str(report.notes)


def test_float_experts_load_only_beside_float8(tmp_path):
    with pytest.raises(qrepack.CheckpointError, match=r"rearranges.*experts.*'qfloat8'"):
        export_of("mixtral", tmp_path, weights="qint8", exclude="*.experts")
    report = export_of("mixtral", tmp_path, weights="qfloat8", exclude="*.experts")
    assert not any("experts" in layer for layer in report.layouts)


def test_fused_experts_are_said_to_stay_floats(tmp_path):
    assert "no form for fused experts" in str(export_of("gpt_oss", tmp_path, weights="qint8").notes)


def test_a_multimodal_model_has_a_float_tower_and_a_head_that_vllm_finds(tmp_path):
    report = export_of("llava", tmp_path, weights="qint8")
    assert all("language_model" in layer or layer == "lm_head" for layer in report.layouts)
    settings = json.loads((tmp_path / "out/config.json").read_text())["quantization_config"]
    assert vllm_scheme(settings, "language_model.lm_head", is_head=True) is not None
    assert vllm_scheme(settings, "language_model.model.layers.0.self_attn.qkv_proj") is not None
    assert vllm_scheme(settings, "vision_tower.vision_model.encoder.layers.0.self_attn.qkv_proj") is None


def test_include_reaches_a_tower_but_no_router(tmp_path):
    assert any("vision" in layer for layer in export_of("llava", tmp_path / "a", weights="qint8", include="*").layouts)
    report = export_of("phimoe", tmp_path / "c", weights="qint8", include=["*", "*.router"])
    assert not any(layer.endswith(("router", "gate")) for layer in report.layouts)


def test_symmetric_experts_go_out_again_exactly(tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1, "num_local_experts": 2}
    transformers.MixtralForCausalLM(transformers.MixtralConfig(vocab_size=32, **sizes)).save_pretrained(tmp_path / "a")
    qrepack.convert(tmp_path / "a", tmp_path / "out", to="compressed-tensors", weights="qint4")
    qrepack.convert(tmp_path / "out", tmp_path / "again", to="compressed-tensors")
    first, second = (load_file(tmp_path / name / "model.safetensors") for name in ("out", "again"))
    torch.testing.assert_close(first, second, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("to", "qtype"), [("compressed-tensors", "qint8"), ("compressed-tensors", "qfloat8"), ("float", "qint8")]
)
def test_an_adapter_is_only_in_its_own_files(tmp_path, to, qtype):
    model = qrepack.quantize(architectures.build("llama"), qtype)
    model.add_adapter(peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    qrepack.save(model, tmp_path / "source")
    notes = qrepack.convert(tmp_path / "source", tmp_path / "out", to=to).notes
    if to == "compressed-tensors" and qtype == "qint8":
        assert "cannot apply the adapter" in notes[0]
    assert not any("lora" in key for key in load_file(tmp_path / "out/model.safetensors"))
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert relative_error(*(architectures.output_of(each, torch.float32) for each in (theirs, model))) < 1e-4
    (tmp_path / "source/adapter_config.json").unlink()
    with pytest.raises(qrepack.CheckpointError, match="has adapters"):
        qrepack.convert(tmp_path / "source", tmp_path / "other", to=to)
