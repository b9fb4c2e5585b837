import pytest
import torch
from optimum import quanto
from optimum.quanto import requantize as imported_before_the_patch
from optimum.quanto.tensor.packed import PackedTensor
from optimum.quanto.tensor.weights.tinygemm import TinyGemmPackedTensor

import qrepack
from tests.support.libraries import tiny_flux, tiny_llama
from tests.support.models import checkpoint_of, layout_of, loaded, mlp, on_meta, output_of
from tests.support.quanto_state import quanto_state
from tests.support.weights import assert_same_bits, assert_same_state, sample


@pytest.fixture
def patch_and_forbid_slow_paths(monkeypatch):
    def start():
        qrepack.patch()
        for owner, name in [(PackedTensor, "unpack"), (TinyGemmPackedTensor, "unpack"), (TinyGemmPackedTensor, "pack")]:
            monkeypatch.setattr(owner, name, lambda *_: pytest.fail("a slow path ran"))

    return start


def test_it_is_idempotent_and_reversible():
    before = quanto_state()
    qrepack.patch()
    patched = quanto_state()
    qrepack.patch()
    assert before != patched == quanto_state()
    qrepack.unpatch()
    assert quanto_state() == before
    qrepack.unpatch()
    assert quanto_state() == before


def test_a_block_restores_what_it_found():
    before = quanto_state()
    with qrepack.patch():
        with qrepack.patch():
            pass
        assert quanto_state() != before
    assert quanto_state() == before


@pytest.mark.parametrize(
    "change",
    [
        lambda patcher: patcher.setattr(quanto, "__version__", "0.3.0"),
        lambda patcher: patcher.delattr(quanto.WeightQBytesTensor, "optimize"),
        lambda patcher: patcher.setattr(quanto.WeightQBitsTensor, "create", staticmethod(lambda qtype, data: None)),
    ],
)
def test_another_quanto_is_refused_whole(monkeypatch, change):
    change(monkeypatch)
    before = quanto_state()
    with pytest.raises(qrepack.QRepackError, match=r"changed nothing.*optimum-quanto==0\.2\.7"):
        qrepack.patch()
    assert quanto_state() == before


@pytest.mark.usefixtures("quantos_matmul")
def test_freeze(patch_and_forbid_slow_paths):
    theirs, ours = mlp(), mlp()
    checkpoint = checkpoint_of(theirs, freeze=False)
    qrepack.requantize(ours, *checkpoint)
    quanto.freeze(theirs)
    expected = output_of(theirs)
    patch_and_forbid_slow_paths()
    assert_same_bits(output_of(ours), expected)
    quanto.freeze(ours)
    assert layout_of(ours[0].weight) == "tinygemm_cpu"
    assert_same_bits(output_of(ours), expected)


@pytest.mark.parametrize("qtype", ["qint2", "qint4", "qint8"])
@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.usefixtures("quantos_matmul")
def test_load_state_dict(patch_and_forbid_slow_paths, qtype, assign):
    checkpoint, model = checkpoint_of(mlp(), qtype), mlp()
    expected = output_of(loaded(checkpoint, requantize=quanto.requantize))
    quanto.quantize(model, weights=qtype)
    patch_and_forbid_slow_paths()
    model.load_state_dict(checkpoint.state, assign=assign)
    assert_same_state(model.state_dict(), checkpoint.state)
    for key, tensor in checkpoint.state.items():
        if "._" in key:
            tensor.zero_()
    assert_same_bits(output_of(model), expected)


def test_requantize_imported_earlier_is_fast_and_not_strict(patch_and_forbid_slow_paths):
    checkpoint = checkpoint_of(mlp())
    patch_and_forbid_slow_paths()
    assert_same_state(loaded(checkpoint, requantize=imported_before_the_patch).state_dict(), checkpoint.state)
    del checkpoint.state["0.bias"]
    with pytest.warns(qrepack.QRepackWarning, match=r"0\.bias"):
        imported_before_the_patch(on_meta(mlp), state_dict=checkpoint.state, quantization_map=checkpoint.map)


@torch.no_grad()
def test_weights_from_before_the_patch(patch_and_forbid_slow_paths):
    model = loaded(checkpoint_of(mlp()), requantize=quanto.requantize)
    state, values, plain_values = model.state_dict(), model[0].weight.dequantize(), model[3].weight.dequantize()
    patch_and_forbid_slow_paths()
    assert_same_state(model.state_dict(), state)
    assert_same_bits(model[0].weight.dequantize(), values)
    assert_same_bits(model[3].weight.dequantize(), plain_values)
    assert model[0].weight.equal(model[0].weight.to("cpu", copy=True))
    with torch.inference_mode():
        assert layout_of(model.to("cpu").to("meta")[0].weight) == "plain"


def test_shapes_that_crash_quantos_freeze_stay_plain():
    qrepack.patch()
    for source in (sample((1000, 256)), sample(zero_points=True)):
        assert layout_of(source.stock.optimize()) == "plain"


@pytest.mark.parametrize("shard_size", ["5GB", "100KB"])
@pytest.mark.usefixtures("quantos_layouts")
def test_quantized_model_for_causal_lm(patch_and_forbid_slow_paths, tmp_path, shard_size):
    patch_and_forbid_slow_paths()
    saved = quanto.QuantizedModelForCausalLM.quantize(tiny_llama().eval(), weights="qint4", exclude="lm_head")
    saved.save_pretrained(tmp_path)
    if shard_size != "5GB":
        (tmp_path / "model.safetensors").unlink()
        saved._wrapped.save_pretrained(tmp_path, max_shard_size=shard_size)
    model = quanto.QuantizedModelForCausalLM.from_pretrained(tmp_path)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert_same_state(model.state_dict(), saved.state_dict())
    assert qrepack.to_device(model, "cpu") is model
    assert layout_of(model.model.layers[0].mlp.up_proj.weight) == "tinygemm_cpu"


@pytest.mark.usefixtures("quantos_layouts")
def test_quantized_diffusers_model(patch_and_forbid_slow_paths, tmp_path):
    class QuantizedFlux(quanto.QuantizedDiffusersModel):
        base_class = type(on_meta(tiny_flux))

    patch_and_forbid_slow_paths()
    saved = QuantizedFlux.quantize(tiny_flux(), weights="qint4")
    saved.save_pretrained(tmp_path)
    model = QuantizedFlux.from_pretrained(tmp_path)
    assert_same_state(model.state_dict(), saved.state_dict())
    assert layout_of(model.transformer_blocks[0].attn.to_q.weight) == "tinygemm_cpu"


def test_a_load_in_two_steps():
    checkpoint, model = checkpoint_of(mlp()), on_meta(mlp)
    qrepack.patch()
    with pytest.warns(qrepack.QRepackWarning, match="NaN"):
        quanto.requantize(model, {}, checkpoint.map)
    assert output_of(model).isnan().all()
    model.load_state_dict(checkpoint.state)
    assert_same_bits(output_of(model), output_of(loaded(checkpoint)))


def test_a_models_own_load_state_dict_is_called_or_named():
    class Renaming(torch.nn.Sequential):
        def load_state_dict(self, state, **options):
            return super().load_state_dict({key.replace("beta", "bias"): t for key, t in state.items()}, **options)

    checkpoint = checkpoint_of(mlp())
    with pytest.warns(qrepack.QRepackWarning, match="Renaming overrides load_state_dict"):
        loaded(checkpoint, lambda: Renaming(*mlp()))
    legacy = checkpoint._replace(state={key.replace("bias", "beta"): t for key, t in checkpoint.state.items()})
    qrepack.patch()
    assert_same_state(loaded(legacy, lambda: Renaming(*mlp()), None, quanto.requantize).state_dict(), checkpoint.state)


@pytest.mark.parametrize("qtype", ["qint4", "qint8"])
@pytest.mark.usefixtures("quantos_matmul")
def test_an_unfrozen_model_still_compiles(qtype):
    if torch.__version__ < "2.7":
        pytest.skip("stock quanto does not compile on this torch either")
    model, inputs = mlp(torch.float32), torch.randn(3, 256)
    quanto.quantize(model, weights=qtype)
    qrepack.patch()
    assert_same_bits(output_of(torch.compile(model, backend="eager"), inputs), output_of(model, inputs))
