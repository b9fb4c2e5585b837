"""Compares qrepack's model with the library's own float model, through quantizing, saving and reloading.

With QREPACK_SWEEP=all, as `make test-architectures` sets it, it takes every architecture that can be built small.
"""

import os
import warnings

import pytest
import torch
from optimum import quanto

import qrepack
from tests.support import architectures
from tests.support.weights import assert_same_bits

ODDITIES = {
    "computed buffers": "gptj codegen llama gemma2 gemma3_text phi3 gpt_neox m2m_100 xglm esm",
    "keys that are never saved": "marian pegasus",
    "ties": "t5 mt5 bart bert roberta albert electra deberta-v2 opt whisper",
    "subclasses of Linear and Conv2d": "bit falcon llama4_text phimoe",
    "fused experts": "mixtral qwen3_moe olmoe gpt_oss deepseek_v3 granitemoe",
    "renamed or split tensors": "nomic_bert vit llava gemma3 qwen2_5_vl dinov2",
    "Conv1D, Conv1d and weight norm": "gpt2 wav2vec2 mamba",
    "layers that are called by their weights": "siglip clip bloom",
    "batch norm": "resnet convnext",
}
CHOSEN = [*" ".join(ODDITIES.values()).split(), *architectures.DIFFUSERS]
# These differ from the library's model for reasons that are not qrepack's, in the dtypes that are listed.
_ROUTING = "a rounding in bf16 sends a token to another expert, or changes a length"
KNOWN = {
    "chinese_clip": ("the library zeroes the saved padding row", torch.float32, torch.bfloat16),
    "granite_speech5": ("the library casts an integer buffer to floats", torch.float32, torch.bfloat16),
    **dict.fromkeys(
        ("minimax_m3_vl_text", "muse_spark_text", "openai_privacy_filter", "vits"), (_ROUTING, torch.bfloat16)
    ),
}
IS_FULL = os.environ.get("QREPACK_SWEEP") == "all"


def error(found, expected):
    return float((found.double() - expected.double()).norm() / expected.double().norm().clamp(min=1e-30))


def tensors_of(model):
    return dict(model.named_parameters(remove_duplicate=False)) | dict(model.named_buffers(remove_duplicate=False))


@pytest.fixture(scope="module", params=architectures.all_names() if IS_FULL else CHOSEN)
def saved(request, tmp_path_factory):
    """A class, and a folder into which its library has saved a small model."""
    if request.param not in architectures.all_names():
        pytest.skip("this version of the library lacks it")
    folder = tmp_path_factory.mktemp("float")
    try:
        (model := architectures.build(request.param)).save_pretrained(folder)
        type(model).from_pretrained(folder)
    except Exception as problem:
        if request.param in CHOSEN:
            raise
        pytest.skip(f"it cannot be built small: {problem!r:.80}")
    return type(model), folder, request.param


def output_or_none(model, dtype, is_needed):
    try:
        output = architectures.output_of(model, dtype)
        assert output.isfinite().all()
        return output
    except Exception:
        if is_needed:
            raise
        return None


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@torch.no_grad()
def test_a_model_is_the_librarys_own(saved, dtype, tmp_path, request):
    cls, folder, name = saved
    is_chosen = name in CHOSEN
    reason, *dtypes = KNOWN.get(name, [""])
    if dtype in dtypes:
        request.applymarker(pytest.mark.xfail(reason=reason, raises=(AssertionError, RuntimeError)))
    dense = cls.from_pretrained(folder, torch_dtype=dtype)
    try:
        model = qrepack.from_pretrained(cls, folder, weights="qint8", dtype=dtype)
    except qrepack.QRepackError as problem:
        if is_chosen or "nothing to quantize" not in str(problem):
            raise
        pytest.skip(str(problem))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The tokenizer")
        qrepack.save(model, tmp_path)
    reloaded = qrepack.from_pretrained(cls, tmp_path)

    found, again = tensors_of(model), tensors_of(reloaded)
    assert found.keys() == again.keys()
    for key, tensor in found.items():
        assert_same_bits(*(t.dequantize() if isinstance(t, quanto.QTensor) else t.data for t in (again[key], tensor)))
    rounded = {}
    for key, tensor in tensors_of(dense).items():
        if (values := architectures.dequantized(model, key)) is not None:
            assert (values.dtype, error(values, tensor) < 0.02) == (tensor.dtype, True), key
            rounded[key] = values
        else:
            torch.testing.assert_close(
                found[key].data, tensor.data, rtol=0, atol=0, equal_nan=True, msg=lambda m, key=key: f"{key}: {m}"
            )
    assert rounded

    if (expected := output_or_none(dense, dtype, is_chosen)) is not None:
        output = architectures.output_of(model, dtype)
        assert_same_bits(architectures.output_of(reloaded, dtype), output)
        # The error of quantizing is that of the library's model with the rounded weights.
        for key, values in rounded.items():
            path, _, name = key.rpartition(".")
            setattr(dense.get_submodule(path), name, torch.nn.Parameter(values))
        allowed = 2 * error(architectures.output_of(dense, dtype), expected) + (1e-5 if dtype.itemsize == 4 else 0.02)
        assert error(output, expected) <= allowed
