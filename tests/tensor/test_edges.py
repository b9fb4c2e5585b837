"""Uses of a quantized model at the edges of torch: compiling, assigning, and moving under a live graph."""

import pytest
import torch
from torch import nn

import qrepack
from tests.support.libraries import relative_error


def layers(qtype="qint8", bias=True):
    model = nn.Sequential(nn.Linear(64, 32, bias=bias), nn.Linear(32, 48, bias=bias))
    return qrepack.quantize(model, qtype).requires_grad_(False)


def compiled(function):
    torch.compiler.reset()
    return torch.compile(function, backend="aot_eager")


@pytest.mark.parametrize("write", [lambda w: w[1].zero_(), lambda w: w.t()[:, 1].mul_(0), lambda w: w.mul_(0)])
def test_a_compiled_write_takes_effect_or_raises(write):
    before = (weight := layers()[0].weight).dequantize()
    try:
        compiled(write)(weight)
    except (RuntimeError, qrepack.QRepackError):
        assert torch.equal(weight.dequantize(), before)
    else:
        assert not weight.dequantize()[1].any()


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("qtype", ["qint8", "qint4", "qfloat8"])
def test_compiling_keeps_autocasts_dtype(qtype, bias):
    model, rows = layers(qtype, bias), torch.randn(3, 64)
    with torch.autocast("cpu", torch.bfloat16):
        eager, found = model(rows), compiled(model)(rows)
    assert found.dtype == eager.dtype
    assert relative_error(found, eager) < 0.02


def test_an_offloaded_model_compiles():
    expected = (model := layers())(rows := torch.randn(3, 64))
    with qrepack.offload(model, "cpu", max_memory=4000):
        assert torch.equal(compiled(model)(rows), expected)


def test_a_dense_tensor_refuses_a_weight_as_its_data():
    dense = nn.Parameter(torch.ones(32, 64))
    with pytest.raises(qrepack.LayoutError, match="dequantize"):
        dense.data = layers()[0].weight
    assert float(dense.detach().sum()) == 32 * 64


def test_a_convolution_is_cast_while_its_output_is_alive():
    model, images = qrepack.quantize(nn.Sequential(nn.Conv2d(4, 4, 3)), "qint8"), torch.randn(1, 4, 6, 6)
    output = model(images)
    assert relative_error(model.double()(images.double()).detach(), output.detach()) < 1e-5


def test_fsdp2_on_one_process(monkeypatch):
    from torch.distributed import HashStore, destroy_process_group, fsdp, init_process_group

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    expected = (model := layers("qint4"))(rows := torch.randn(3, 64))
    init_process_group("gloo", store=HashStore(), rank=0, world_size=1)
    try:
        assert torch.equal(fsdp.fully_shard(model)(rows), expected)
    finally:
        destroy_process_group()
