"""Every matmul on a GPU against the float64 product, and which of them a call reaches."""

from functools import partial

import pytest
import torch
from optimum.quanto.library.extensions.extension import Extension
from torch.nn import functional

from qrepack._matmul import trust
from qrepack._tensor import linear
from qrepack._tensor.tensor import tensor_for
from tests.support.libraries import relative_error
from tests.support.products import ProductsOnADevice, exact, weight_named

from .test_models import weight_in


@pytest.fixture
def device(gpu):
    return gpu


class TestOnAGpu(ProductsOnADevice):
    pass


@pytest.mark.parametrize("layout", ["awq", "marlin", "marlin8"])
def test_many_rows_never_make_quanto_compile(gpu, monkeypatch, layout):
    monkeypatch.setattr(trust, "_verdicts", {})
    monkeypatch.setattr(trust, "_why_not_loaded", lambda: pytest.fail("The extension was asked for."))
    monkeypatch.setattr(Extension, "lib", property(lambda self: pytest.fail(f"{self.name} was asked for.")))
    weight, input = weight_in(layout, gpu), torch.randn(300, 512).half()
    assert relative_error(functional.linear(input.to(gpu), weight.to_quanto()).cpu(), exact(input, weight)) < 1e-3


@pytest.mark.parametrize("layout", ["plain", "tinygemm_cuda", "awq", "marlin", "marlin8"])
@pytest.mark.parametrize("rows", [1, 5])
def test_every_layout_gets_the_shortcut(gpu, request, monkeypatch, layout, rows):
    if layout not in ("plain", "tinygemm_cuda"):
        request.getfixturevalue("quanto_kernels")
    weight = weight_in(layout, gpu)
    tensor, (n, k) = weight.to_quanto(), weight.shape
    input, bias = torch.randn(1, rows, k).to(gpu, weight.dtype), torch.randn(n).to(gpu, weight.dtype)
    first = functional.linear(input, tensor, bias)
    monkeypatch.setattr(linear, "multiply", None)
    assert torch.equal(functional.linear(input, tensor, bias), first)


@pytest.mark.parametrize("layout", ["plain", "tinygemm_cuda", "awq", "marlin", "marlin8"])
def test_transforms_after_the_shortcut(gpu, request, layout):
    if layout not in ("plain", "tinygemm_cuda"):
        request.getfixturevalue("quanto_kernels")
    weight = weight_in(layout, gpu)
    tensor, inputs = weight.to_quanto(), torch.randn(3, 2, weight.shape[1]).to(weight.dtype)
    layer, on_gpu = partial(functional.linear, weight=tensor), inputs.to(gpu)
    layer(on_gpu[0])
    assert relative_error(torch.vmap(layer)(on_gpu).cpu(), exact(inputs, weight)) < 1e-2
    tangent = torch.func.jvp(layer, (on_gpu[0],), (on_gpu[1],))[1]
    assert relative_error(tangent.cpu(), exact(inputs[1], weight)) < 1e-2


def test_decoding_makes_no_dequantized_copy(gpu):
    tensor, input = tensor_for(weight_named("qint8", torch.bfloat16, gpu)), torch.randn(1, 256).to(gpu, torch.bfloat16)
    functional.linear(input, tensor)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    functional.linear(input, tensor)
    assert torch.cuda.max_memory_allocated() - before < tensor.numel() // 8


@pytest.mark.parametrize("is_checked", [False, True])
def test_the_own_matmul_in_a_cuda_graph(gpu, monkeypatch, is_checked):
    monkeypatch.setattr(trust, "_verdicts", {})
    weight, graph = weight_named("qint8", torch.bfloat16, gpu), torch.cuda.CUDAGraph()
    tensor, input = tensor_for(weight), torch.randn(2, 256).to(gpu, torch.bfloat16)
    functional.linear(input, tensor if is_checked else weight.dequantize())  # cuBLAS starts here.
    with torch.cuda.graph(graph):
        output = functional.linear(input, tensor)
    input.neg_()
    graph.replay()
    assert relative_error(output.cpu(), exact(input, weight)) < 8e-3
    assert bool(trust._verdicts) == is_checked
