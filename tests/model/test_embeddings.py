import copy

import pytest
import torch
from optimum import quanto
from torch import nn

import qrepack
from tests.support.models import QTYPES, checkpoint_of, layout_of, loaded
from tests.support.weights import assert_same_bits, assert_same_state

IDS = torch.tensor([[3, 63, 0, 3]])


class Shifted(nn.Embedding):
    def forward(self, input):
        return super().forward(63 - input) * 3


def table_and_checkpoint(cls, qtype, **options):
    """An embedding is stored as a Linear without a bias is."""
    checkpoint = checkpoint_of(source := nn.Sequential(nn.Linear(256, 64, bias=False)).bfloat16(), qtype, **options)
    return cls.from_pretrained(source[0].qweight.dequantize().detach(), False, padding_idx=0), checkpoint


def embedding_from(checkpoint, cls):
    return loaded(checkpoint, lambda: nn.Sequential(cls(64, 256, padding_idx=0)).bfloat16())


@pytest.mark.parametrize("cls", [nn.Embedding, Shifted])
@pytest.mark.parametrize("qtype", QTYPES)
def test_an_embedding_loads_moves_pickles_and_saves(qtype, cls, tmp_path):
    dense, checkpoint = table_and_checkpoint(cls, qtype)
    model = embedding_from(checkpoint, cls)
    qrepack.save(model, tmp_path)
    qrepack.load(again := nn.Sequential(cls(64, 256)), tmp_path)
    (reloaded := copy.deepcopy(again)).load_state_dict(checkpoint.state)
    torch.save(model, tmp_path / "pickle")
    for other in (
        again,
        reloaded,
        torch.load(tmp_path / "pickle", weights_only=False),
        qrepack.to_device(model, "cpu"),
    ):
        assert type(other[0]) is type(model[0])
        assert isinstance(other[0], cls)
        assert_same_bits(other(IDS), dense(IDS))
        assert_same_state(other.state_dict(), checkpoint.state)
    assert qrepack.to_device(again, "meta")(IDS.to("meta")).shape == (1, 4, 256)
    qrepack.widen(model, "float")
    assert type(model[0]) is cls
    assert_same_bits(model(IDS), dense(IDS))


@pytest.mark.parametrize("cls", [nn.Embedding, Shifted])
@pytest.mark.parametrize("freeze", [True, False])
def test_the_gradient_is_a_dense_embeddings(cls, freeze):
    dense, checkpoint = table_and_checkpoint(cls, "qint8", freeze=freeze)
    model = embedding_from(checkpoint, cls)
    assert_same_bits(output := model(IDS), expected := dense(IDS))
    (output.sum() + expected.sum()).backward()
    assert_same_bits(model[0].weight.grad, dense.weight.grad)


@pytest.mark.parametrize("qtype", ["qint8", "qint4"])
@pytest.mark.usefixtures("quantos_layouts")
def test_an_embedding_compiles(qtype):
    dense, checkpoint = table_and_checkpoint(Shifted, qtype)
    model = embedding_from(checkpoint, Shifted).requires_grad_(False)
    assert layout_of(model[0].weight) == ("plain" if qtype == "qint8" else "tinygemm_cpu")
    assert_same_bits(torch.compile(model, backend="aot_eager", fullgraph=True)(IDS), dense(IDS))


def test_quanto_still_leaves_embeddings_alone():
    embedding_from(table_and_checkpoint(nn.Embedding, "qint8")[1], nn.Embedding)
    with qrepack.patch():
        quanto.quantize(model := nn.Sequential(nn.Embedding(4, 4)), weights="qint8")
    assert type(model[0]) is nn.Embedding
