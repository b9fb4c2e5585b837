"""torch's common operators on a quantized weight give what they give on its dequantized form."""

import pytest
import torch
from torch import nn
from torch.nn import functional

import qrepack
from qrepack._runtime.torch_private import tree_leaves
from tests.support.models import QTYPES, checkpoint_of
from tests.support.weights import assert_same_bits

OPERATORS = """
x @ w.t(); x @ w.T; w @ x.t(); torch.addmm(w[:, 0], x, w.t()); torch.einsum("bi,oi->bo", x, w); w.mv(x[0])
w + 1; w * w; w - w[0]; 1 / w; w.abs(); w.exp(); w.clamp(0); w > 0; w.where(w > 0, 0); w.isnan(); w.sign()
w.sum(); w.mean(1); w.amax(0); w.norm(dim=1); w.argmax(); w.cumsum(0); w.var(); w.topk(3); w.sort(); w.softmax(-1)
w[3]; w[:, 5:9]; w[2:9:3, ::2]; w[3, 4].item(); w[torch.tensor([1, 1, 7])]; w[w > 0]; w[None]; w[1].tolist()
w.view(-1); w.reshape(4, -1); w.t().reshape(-1); w.t().contiguous(); w.t().t(); w.permute(1, 0); w.expand(2, -1, -1)
w.chunk(2); w.split(100, 1); w.unbind(); w.diagonal(); w.unfold(1, 4, 8); w.view(torch.int16); w.flip(0); w.roll(1)
w.t().float(); w[0].to(torch.float64); w[:2].clone(); w.repeat(2, 1); w.tril(); torch.cat([w, w]); torch.stack([w, w])
torch.zeros_like(w[0]); w.new_ones(3); x.type_as(w); torch.equal(w[0], w[0]); torch.allclose(w, w + 0); w.tolist()
functional.embedding(torch.tensor([0, 5]), w); functional.linear(w, x); functional.linear(x, w[:4], w[0, :4])
functional.conv1d(x[..., None], w[..., None]); functional.layer_norm(x, (256,), w[0]); functional.pad(w, (1, 1))
functional.dropout(w, training=False) + 0; functional.normalize(w); torch.outer(w[0], w[1]); torch._foreach_neg([w])
"""


@pytest.mark.parametrize("qtype", QTYPES)
@pytest.mark.parametrize("place", ["resident", "offloaded", "stock under patch"])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_operators_give_the_dense_result(qtype, place, mode):
    layers = [nn.Linear(256, 16), nn.Linear(256, 16), nn.Conv2d(32, 8, 3), nn.Conv2d(32, 8, 3)]
    checkpoint_of(model := nn.ModuleList(layers).bfloat16(), qtype)
    dense = [layer.weight.dequantize().detach() for layer in model.requires_grad_(False)]
    if place == "stock under patch":
        qrepack.patch()
    else:
        qrepack.to_device(model, "cpu")
    if place == "offloaded":
        qrepack.offload(model, "cpu", max_memory=5_000)
    names = {"torch": torch, "functional": functional, "x": torch.randn(3, 256).bfloat16()}
    image = torch.randn(2, 32, 5, 5).bfloat16()
    with mode():
        for operator in (part.strip() for line in OPERATORS.split("\n")[1:-1] for part in line.split(";")):
            for layer, values in zip(model[:2], dense, strict=False):
                results = (tree_leaves(eval(operator, names | {"w": w})) for w in (layer.weight, values))
                for found, expected in zip(*results, strict=True):
                    if isinstance(expected, torch.Tensor):
                        assert_same_bits(found.clone(), expected.clone(), operator)
                    else:
                        assert found == expected, operator
        for layer, values in zip(model[2:], dense[2:], strict=True):
            assert_same_bits(layer(image), functional.conv2d(image, values, layer.bias.clone()))
