import pytest
import torch
from torch import nn

import qrepack
from qrepack import CheckpointError, QRepackWarning
from tests.support.models import checkpoint_of, loaded, mlp, on_meta, output_of
from tests.support.weights import assert_same_bits, assert_same_state


def fingerprint(model):
    return [
        (
            name,
            id(module),
            type(module),
            sorted(vars(module)),
            len(module._forward_hooks),
            len(module._forward_pre_hooks),
        )
        for name, module in model.named_modules()
    ], [(name, id(tensor)) for name, tensor in [*model.named_parameters(), *model.named_buffers()]]


def assert_refused(state, quantization_map, message, error=CheckpointError, **options):
    model = mlp()
    before, output = fingerprint(model), output_of(model)
    with pytest.raises(error, match=message):
        qrepack.requantize(model, state, quantization_map, **options)
    assert fingerprint(model) == before
    assert_same_bits(output_of(model), output)


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize(
    ("key", "spoil", "message"),
    [
        ("2.weight._data._data", lambda t: t[1:], r"expected shape \[144, 128\].*found shape \[143, 128\]"),
        ("2.weight._data._data", lambda t: t.to(torch.int8), r"torch.uint8.*found.*torch.int8"),
        ("2.weight._scale", lambda t: t.t(), r"\[288, 1\].*found shape \[1, 288\]"),
        ("2.weight._scale", lambda t: t.int(), r"bfloat16.*found.*int32"),
        ("2.weight._shift", lambda t: t.half(), r"bfloat16 or torch.uint8.*found.*float16"),
        ("3.bias", lambda t: t[:3], r"expected shape \[16\], found \[3\]"),
        ("3.bias", lambda t: t.long(), r"floating-point dtype, found torch.int64"),
        ("3.bias", lambda t: t.to("meta"), r"meta device"),
        ("3.bias", lambda t: t.tolist(), r"found list"),
    ],
)
def test_a_tensor_that_does_not_fit(key, spoil, message, strict):
    state, quantization_map = checkpoint_of(mlp(), activations="qint8")
    assert_refused({**state, key: spoil(state[key])}, quantization_map, f"^{key}: .*{message}", strict=strict)


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize(
    ("saved", "mapped", "message"),
    [
        ("qint4", "qint2", "qint2 weight.*found shape"),
        ("qint2", "qint4", "qint4 weight.*found shape"),
        ("qint4", "qint8", "expected a qint8 weight.*found a qint2 or qint4"),
        ("qint8", "qint4", "expected a qint4 weight.*found an 8-bit"),
        ("qint8", "qfloat8", "float8_e4m3fn.*found.*int8"),
        ("qfloat8_e5m2", "qfloat8_e4m3fn", "float8_e4m3fn.*found.*e5m2"),
        ("qint4", "none", "expected an unquantized tensor"),
        ("qint4", "qint3", "found 'qint3'"),
    ],
)
def test_a_wrong_qtype(saved, mapped, message, strict):
    state, quantization_map = checkpoint_of(mlp(), saved)
    quantization_map["3"]["weights"] = mapped
    assert_refused(state, quantization_map, f"3.*{message}", strict=strict)


def test_malformed_arguments():
    state, quantization_map = checkpoint_of(mlp())
    assert_refused(state, "quanto_qmap.json", "expected a dict, found str")
    assert_refused(state, {"0": "qint4"}, "'0': expected the fields")
    assert_refused(state, {"0": {"weights": "qint4", "activations": "qint4"}}, "expected activations")
    assert_refused("model.safetensors", quantization_map, r"qrepack\.load")
    assert_refused(state, quantization_map, "device 'gpu'", qrepack.QRepackError, device="gpu")
    with pytest.raises(CheckpointError, match="the model itself"):
        qrepack.requantize(nn.Linear(4, 4), {}, {"": quantization_map["0"]})


@pytest.mark.parametrize(("name", "found"), [("decoder", "no module"), ("", "a module of type Sequential")])
def test_a_map_entry_without_a_module(name, found):
    state, quantization_map = checkpoint_of(mlp())
    quantization_map[name] = quantization_map["0"]
    assert_refused(state, quantization_map, f"found {found} at '{name}'")
    with pytest.warns(QRepackWarning, match=found):
        assert qrepack.requantize(mlp(), state, quantization_map, strict=False).missing_modules == [name]


@pytest.mark.parametrize("key", ["1.weight", "2.weight._shift", "0.bias"])
def test_a_missing_key(key):
    state, quantization_map = checkpoint_of(mlp())
    del state[key]
    assert_refused(state, quantization_map, f"missing: {key}.*strict=False")
    name = key.partition("._")[0]
    for model, message in [(mlp(), "keeps the values"), (on_meta(mlp), f"filled with NaN.*: {name}")]:
        kept = model.get_parameter(name)
        with pytest.warns(QRepackWarning, match=message) as caught:
            report = qrepack.requantize(model, state, quantization_map, strict=False)
        assert report.missing_keys == [key]
        assert model.get_parameter(name).isnan().all() if kept.is_meta else model.get_parameter(name) is kept
        assert caught[0].filename == __file__


def test_prefixed_keys_show_in_the_error():
    state, quantization_map = checkpoint_of(mlp())
    assert_refused({f"unet.{key}": value for key, value in state.items()}, quantization_map, r"uses: unet\.0")


def test_unexpected_keys_are_reported():
    state, quantization_map = checkpoint_of(mlp())
    state = {**state, "2.bias": torch.ones(96), "extra": 1}
    with pytest.warns(QRepackWarning, match=r"2\.bias, extra"):
        report = qrepack.requantize(mlp(), state, quantization_map, strict=False)
    assert report.unexpected_keys == ["2.bias", "extra"]
    assert_refused(state, quantization_map, "layer has no bias")
    del state["2.bias"]
    with pytest.warns(QRepackWarning, match="extra"):
        assert qrepack.requantize(mlp(), state, quantization_map).unexpected_keys == ["extra"]


def test_a_frozen_weight_is_not_relabelled():
    model = loaded(checkpoint_of(mlp(), "qint8"))
    with pytest.warns(QRepackWarning), pytest.raises(CheckpointError, match=r"qint4.*found.*qint8"):
        qrepack.requantize(model, {}, checkpoint_of(mlp()).map, strict=False)
    assert model[0].weight_qtype.name == "qint8"


def test_an_interrupted_load_changes_nothing():
    state, quantization_map = checkpoint_of(mlp())

    class Interrupted(dict):
        def __getitem__(self, key):
            if key == "3.bias":
                raise KeyboardInterrupt
            return super().__getitem__(key)

    assert_refused(Interrupted(state), quantization_map, None, KeyboardInterrupt)


def test_an_interrupt_in_the_last_step_leaves_the_model_whole(monkeypatch):
    def interrupt(**_):
        raise KeyboardInterrupt

    checkpoint, model = checkpoint_of(mlp()), mlp()
    parameters, before = list(model.parameters()), {key: value.clone() for key, value in model.state_dict().items()}
    monkeypatch.setattr("qrepack._load.requantize.LoadReport", interrupt)
    with pytest.raises(KeyboardInterrupt):
        qrepack.requantize(model, *checkpoint)
    assert all(old is new for old, new in zip(parameters, model.parameters(), strict=True))
    assert_same_state(model.state_dict(), before)
