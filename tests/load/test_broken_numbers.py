"""Checkpoints that would load without an error, and give a model that computes nonsense."""

import diffusers
import pytest
import torch
from safetensors.torch import load_file
from transformers import LlamaForCausalLM

import qrepack
from tests.support import architectures
from tests.support.checkpoints import write_weights
from tests.support.foreign_files import assert_values, comfy_state, values_in
from tests.support.libraries import relative_error, saved_to, seeded_llama

UP = "model.layers.0.mlp.up_proj.weight"
READERS = {
    "load": lambda source, out: qrepack.from_pretrained(LlamaForCausalLM, source),
    "mapped": lambda source, out: qrepack.from_pretrained(LlamaForCausalLM, source, mmap=True),
    "cast": lambda source, out: qrepack.from_pretrained(LlamaForCausalLM, source, dtype="bfloat16"),
    "to quanto": lambda source, out: qrepack.convert(source, out),
    "to floats": lambda source, out: qrepack.convert(source, out, to="float"),
}


def edit(folder, change):
    (file,) = folder.glob("*.safetensors")
    state = {key: value.clone() for key, value in load_file(file).items()}
    change(state)
    file.unlink()
    write_weights(file, state, {"format": "pt"})
    return folder


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize(
    ("to", "qtype", "part", "value"),
    [
        ("quanto", "qint8", "._scale", torch.nan),
        ("quanto", "qint4", "._shift", torch.inf),
        ("compressed-tensors", "qint8", "_scale", -torch.inf),
        ("compressed-tensors", "qint4", "_scale", torch.nan),
    ],
)
def test_every_reader_refuses_a_scale_that_is_not_finite(tmp_path, to, qtype, part, value, reader):
    floats = saved_to(tmp_path / "float", seeded_llama(hidden_size=128, intermediate_size=128))
    qrepack.convert(floats, tmp_path / "source", to=to, weights=qtype)
    source = edit(tmp_path / "source", lambda state: state[UP + part][-1].fill_(value))
    with pytest.raises(qrepack.CheckpointError, match=r"up_proj.* not finite"):
        READERS[reader](source, tmp_path / "out")
    assert not list((tmp_path / "out").glob("*.safetensors"))


@pytest.mark.parametrize(
    ("qtype", "factor", "message"), [("qfloat8_e5m2", 0.02, "too small"), ("qint8", 1e9, "finite")]
)
def test_a_cast_that_would_ruin_the_scales_is_refused(tmp_path, qtype, factor, message):
    model = seeded_llama()
    model.get_parameter(UP).data.mul_(factor)
    qrepack.save(qrepack.quantize(model, qtype, include="*.up_proj"), tmp_path)
    with pytest.raises(qrepack.CheckpointError, match=f"up_proj.* {message}.*bfloat16"):
        qrepack.from_pretrained(LlamaForCausalLM, tmp_path, dtype="float16")
    found = qrepack.from_pretrained(LlamaForCausalLM, tmp_path, dtype="bfloat16")
    assert relative_error(values_in(found)[UP].detach(), values_in(model)[UP].detach()) < 0.01


def test_a_missing_key_of_diffusers_is_initialized_as_a_new_model_has_it(tmp_path):
    qrepack.save(qrepack.quantize(architectures.build("UNet2DModel"), "qint8"), tmp_path)
    edit(tmp_path, lambda state: (state.pop("conv_norm_out.bias"), state.pop("conv_norm_out.weight")))
    with pytest.warns(qrepack.QRepackWarning, match="conv_norm_out"):
        norm = qrepack.from_pretrained(diffusers.UNet2DModel, tmp_path, strict=False).conv_norm_out
    assert (norm.weight.unique().tolist(), norm.bias.unique().tolist()) == ([1], [0])


def test_the_patched_loader_keeps_the_scales_of_a_folder_without_a_quantization_config(tmp_path):
    model = architectures.build("WanTransformer3DModel")
    stored, values = comfy_state(model.state_dict(), ["blocks.0.attn1.to_q"], "e4m3")
    edit(saved_to(tmp_path, model), lambda state: state.update(stored))
    with qrepack.patch():
        assert_values(type(model).from_pretrained(tmp_path, torch_dtype=torch.float32), values, tolerance=1e-6)
