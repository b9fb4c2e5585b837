"""The Drop-in, Lossless and Owned promises, with quanto's `requantize` as the oracle."""

from collections import Counter
from collections.abc import Mapping
from functools import partial

import pytest
import torch
from optimum import quanto
from safetensors.torch import load_file, save_file
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import qrepack
from tests.support.models import checkpoint_of, layout_of, loaded, mlp, on_meta, output_of
from tests.support.weights import assert_same_bits, assert_same_state, sample

QTYPES = ["qint2", "qint4", "qint8", "qfloat8_e4m3fn", "qfloat8_e4m3fnuz", "qfloat8_e5m2"]
DTYPES = [torch.bfloat16, torch.float16, torch.float32]


def assert_like_quanto(checkpoint, build, inputs=None):
    ours, theirs = loaded(checkpoint, build), loaded(checkpoint, build, requantize=quanto.requantize)
    assert_same_bits(output_of(ours, inputs), output_of(theirs, inputs))
    assert_same_state(ours.state_dict(), checkpoint.state)
    assert quanto.quantization_map(ours) == checkpoint.map
    for mine, stock in zip(ours.modules(), theirs.modules(), strict=True):
        assert type(mine) is type(stock)
        assert vars(mine).keys() - {"freeze", "_load_from_state_dict"} == vars(stock).keys()
        for name in ("name", "weight_qtype", "weight_group_size", "activation_qtype"):
            assert getattr(mine, name, None) == getattr(stock, name, None)
        for name in ("weight", "optimizer"):
            assert isinstance(getattr(mine, name, None), type(getattr(stock, name, None)))


@pytest.mark.parametrize("qtype", QTYPES)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("freeze", [True, False])
@pytest.mark.usefixtures("quantos_matmul")
def test_linear_models(qtype, dtype, freeze):
    assert_like_quanto(checkpoint_of(mlp(dtype), qtype, freeze=freeze), partial(mlp, dtype))


@pytest.mark.parametrize("qtype", ["qint2", "qint4", "qint8", "qfloat8"])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_convolutions(qtype, dtype, memory_format):
    def build():
        layers = [
            nn.Conv2d(3, 32, 3),
            nn.Conv2d(32, 15, 3, bias=False),
            nn.Conv2d(15, 3, 1, groups=3),
            nn.Conv2d(3, 1, 2),
        ]
        return nn.Sequential(*layers).to(dtype, memory_format=memory_format)

    assert_like_quanto(checkpoint_of(build(), qtype), build, torch.randn(2, 3, 9, 9, dtype=dtype))


@pytest.mark.parametrize("qtype", ["qint2", "qint4", "qint8"])
@pytest.mark.parametrize("shape", [(64, 1), (256, 1), (130, 7), (160, 5), (192, 3), (128, 16), (1, 4)], ids=str)
@pytest.mark.usefixtures("quantos_matmul")
def test_odd_shapes(qtype, shape):
    def build():
        return nn.Sequential(nn.Linear(*shape))

    assert_like_quanto(checkpoint_of(build(), qtype), build)


@pytest.mark.parametrize("weights", ["qint4", "qint8"])
@pytest.mark.parametrize("activations", ["qint8", "qfloat8"])
@pytest.mark.parametrize("affine", [True, False])
def test_quantized_activations(weights, activations, affine):
    def build():
        return nn.Sequential(nn.Linear(256, 256), nn.LayerNorm(256, elementwise_affine=affine), nn.Linear(256, 32))

    model = build()
    quanto.quantize(model, weights=weights, activations=activations)
    with quanto.Calibration(streamline=False):
        output_of(model)
    quanto.freeze(model)
    checkpoint = checkpoint_of(nn.Sequential())._replace(state=model.state_dict(), map=quanto.quantization_map(model))
    assert_like_quanto(checkpoint, build)


@pytest.mark.usefixtures("quantos_matmul")
def test_subclasses_of_linear():
    class Dense(nn.Linear):
        pass

    def build():
        return nn.Sequential(Dense(256, 32)).bfloat16()

    checkpoint = checkpoint_of(build())
    ours, theirs = loaded(checkpoint, build), loaded(checkpoint, build, requantize=quanto.requantize)
    assert_same_bits(output_of(ours), output_of(theirs))
    assert_same_state(ours.state_dict(), checkpoint.state)
    assert quanto.quantization_map(ours) == checkpoint.map
    assert type(ours[0]).__bases__ == (Dense, type(theirs[0]))


@pytest.mark.usefixtures("quantos_matmul")
def test_a_head_that_the_kernel_cannot_take_stays_plain():
    source = nn.Sequential(nn.Linear(256, 256), nn.Linear(256, 1000)).bfloat16()
    checkpoint, model = checkpoint_of(source), nn.Sequential(nn.Linear(256, 256), nn.Linear(256, 1000))
    assert qrepack.requantize(model, *checkpoint).layouts == {"0": "tinygemm_cpu", "1": "plain"}
    inputs = torch.randn(2, 256, dtype=torch.bfloat16)
    assert_same_bits(output_of(model[1], inputs), output_of(source[1], inputs))


def test_zero_points():
    checkpoint, source = checkpoint_of(mlp()), sample((384, 256), zero_points=True)
    source.stock.save_to_state_dict(checkpoint.state, "0.weight.", False)
    model = loaded(checkpoint)
    assert_same_bits(model[0].weight.dequantize(), source.stock.dequantize())
    assert_same_state(model.state_dict(), checkpoint.state)


def test_the_test_checkpoints_are_ones_that_quanto_loses_bits_of():
    checkpoint = checkpoint_of(mlp())
    state = loaded(checkpoint, requantize=quanto.requantize).state_dict()
    assert not torch.equal(state["0.weight._shift"], checkpoint.state["0.weight._shift"])


@pytest.mark.parametrize("qtype", ["qint2", "qint4", "qint8"])
def test_the_dict_is_untouched_and_not_aliased(qtype):
    checkpoint = checkpoint_of(mlp(), qtype)
    entries, copies = dict(checkpoint.state), {key: value.clone() for key, value in checkpoint.state.items()}
    model = loaded(checkpoint)
    assert all(checkpoint.state[key] is value for key, value in entries.items())
    assert_same_state(checkpoint.state, copies)
    for tensor in entries.values():
        tensor.zero_()
    assert_same_state(model.state_dict(), copies)


def test_the_file_may_go_after_the_load(tmp_path):
    checkpoint, path = checkpoint_of(mlp(), "qint8"), tmp_path / "model.safetensors"
    save_file(checkpoint.state, path)
    model = loaded(checkpoint._replace(state=load_file(path)))
    with path.open("r+b") as file:
        file.write(bytes(path.stat().st_size))
    assert_same_state(model.state_dict(), checkpoint.state)


def test_a_lazy_mapping_is_read_once():
    checkpoint, reads = checkpoint_of(mlp()), Counter()

    class Lazy(Mapping):
        def __getitem__(self, key):
            reads[key] += 1
            return checkpoint.state[key].clone()

        def __iter__(self):
            return iter(checkpoint.state)

        def __len__(self):
            return len(checkpoint.state)

    assert_same_state(loaded(checkpoint._replace(state=Lazy())).state_dict(), checkpoint.state)
    assert set(reads.values()) == {1}


def test_no_float_or_unpacked_weight_is_allocated():
    checkpoint, model, sizes = checkpoint_of(mlp()), on_meta(mlp), []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **kwargs or {})
            if type(result) is torch.Tensor and not result.is_meta:
                sizes.append(result.nbytes)
            return result

    with Watch():
        qrepack.requantize(model, *checkpoint)
    assert max(sizes) == 384 * 256 // 2


def test_the_checkpoints_dtype_wins_and_flags_are_kept():
    checkpoint, model = checkpoint_of(mlp()), on_meta(mlp, torch.float32)
    model[0].weight.requires_grad_(False)
    model[1].bias.requires_grad_(False)
    flags = {name: parameter.requires_grad for name, parameter in model.named_parameters()}
    qrepack.requantize(model.eval(), *checkpoint)
    assert {name: parameter.requires_grad for name, parameter in model.named_parameters()} == flags
    assert not model[0].training
    assert_same_state(model.state_dict(), checkpoint.state)


@pytest.mark.parametrize("in_map", [True, False])
def test_reloading_a_quantized_model(in_map):
    model = loaded(checkpoint_of(mlp(), "qint8" if in_map else "qint4", activations="qint8"))
    checkpoint = checkpoint_of(mlp(), activations=None if in_map else "qint8")
    if in_map:  # The new map has no entry for the LayerNorm, which keeps its scales.
        model[1] = nn.LayerNorm(384)
    qrepack.requantize(model, checkpoint.state, checkpoint.map if in_map else {})
    assert_same_bits(output_of(model), output_of(loaded(checkpoint)))


@pytest.mark.usefixtures("quantos_layouts")
def test_the_report():
    checkpoint = checkpoint_of(mlp())
    report = qrepack.requantize(on_meta(mlp), *checkpoint, "cpu")
    assert (report.missing_keys, report.unexpected_keys, report.missing_modules) == ([], [], [])
    assert report.layouts == {"0": "tinygemm_cpu", "2": "tinygemm_cpu", "3": "plain"}
    assert report.bytes == sum(tensor.nbytes for tensor in checkpoint.state.values())
    assert report.seconds > 0
    assert "2 tinygemm_cpu, 1 plain" in repr(report)


def test_loading_inside_the_meta_context_and_onto_meta():
    checkpoint = checkpoint_of(mlp())
    with torch.device("meta"):
        model = loaded(checkpoint)
    assert_same_state(model.state_dict(), checkpoint.state)
    assert layout_of(loaded(checkpoint, device="meta")[0].weight) == "plain"


@pytest.mark.usefixtures("quantos_matmul")
def test_a_registered_quantized_module_is_used(monkeypatch):
    class Doubling(quanto.QLinear):
        def forward(self, input):
            return 2 * super().forward(input)

    monkeypatch.setitem(quanto.nn.qmodule._QMODULE_TABLE, nn.Linear, Doubling)
    assert_like_quanto(checkpoint_of(mlp()), mlp)


def test_a_mask_saved_as_uint8():
    checkpoint, model = checkpoint_of(mlp()), mlp()
    model.register_buffer("mask", torch.zeros(2, dtype=torch.bool))
    qrepack.requantize(model, {**checkpoint.state, "mask": torch.tensor([0, 1], dtype=torch.uint8)}, checkpoint.map)
    assert_same_bits(model.mask, torch.tensor([False, True]))


@pytest.mark.filterwarnings("ignore:`torch.jit")
@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
@pytest.mark.usefixtures("quantos_matmul")
def test_a_torchscript_submodule():
    def build():
        return nn.Sequential(nn.Linear(256, 8), torch.jit.script(nn.Conv1d(3, 3, 1)))

    source, model = build(), build()
    checkpoint, before = checkpoint_of(source), output_of(model)
    model.register_load_state_dict_post_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        qrepack.requantize(model, *checkpoint)
    assert_same_bits(output_of(model), before)
    model = build()
    qrepack.requantize(model, *checkpoint)
    assert_same_bits(output_of(model), output_of(source))
