"""How quanto's CUDA matmuls are called, and what happens when they cannot be."""

import pytest
import torch
from optimum.quanto.library.extensions import get_extension
from torch.nn import functional
from torch.utils import cpp_extension

from qrepack import QRepackWarning
from qrepack._matmul import trust
from tests.support.weights import assert_same_bits, sample

from .test_models import assert_close, weight_in

# Under this switch the kernels get any number of rows.
pytestmark = pytest.mark.usefixtures("quantos_matmul")
KERNELS = {"awq": "awq_v2_gemm_f16i4", "marlin": "marlin_gemm_f16i4", "marlin8": "fp8_marlin_gemm"}


@pytest.fixture
def first_use(gpu, monkeypatch):
    monkeypatch.setattr(trust, "_verdicts", {})
    monkeypatch.setattr(trust, "_reported", set())
    trust._why_not_loaded.cache_clear()
    yield
    trust._why_not_loaded.cache_clear()


@pytest.fixture
def calls(quanto_kernels, monkeypatch):
    """The name and the number of rows of each call of the extension."""
    seen = []

    def spy(name, kernel):
        return lambda input, *arguments: seen.append((name, len(input))) or kernel(input, *arguments)

    for name in (*KERNELS.values(), "awq_v2_gemv_f16i4"):
        monkeypatch.setattr(quanto_kernels, name, spy(name, getattr(quanto_kernels, name)))
    return seen


def assert_right_product(weight, inputs):
    found = functional.linear(inputs, weight.to_quanto())
    assert_close(found, functional.linear(inputs.cpu().float(), weight.dequantize().cpu().float()))
    return found


def rows_for(weight, count):
    return torch.randn(count, weight.shape[1]).to(weight.device, weight.dtype)


def test_awq_never_gets_under_33_rows(gpu, first_use, calls):
    weight = weight_in("awq", gpu)
    for count in range(1, 36):
        assert_right_product(weight, rows_for(weight, count))
        assert calls[-1] == (KERNELS["awq"], max(count, 33))
    assert all(name == KERNELS["awq"] and rows >= 33 for name, rows in calls)  # Those of the check too.


def test_awq_never_reads_past_a_narrow_weight(gpu, quanto_kernels, calls):
    weight = sample((256, 256), dtype=torch.float16).weight.to(gpu, "awq")
    assert_right_product(weight, rows_for(weight, 1))  # The first-use check comes first.
    calls.clear()
    for count in (64, 65, 128, 129):
        assert_right_product(weight, rows_for(weight, count))
    assert [rows for _, rows in calls] == [64, 129]


@pytest.mark.parametrize("layout", KERNELS)
@pytest.mark.parametrize("place", ["cpu", "cuda:0"])
def test_an_input_on_another_device_reaches_no_kernel(second_gpu, calls, layout, place):
    weight = weight_in(layout, second_gpu)
    with pytest.raises(RuntimeError, match="same device"):
        functional.linear(rows_for(weight, 4).to(place), weight.to_quanto())
    assert calls == []


def test_marlin_never_gets_over_32_rows(gpu, first_use, calls):
    weight = weight_in("marlin", gpu)
    for count in (1, 33, 200, 32):
        assert_right_product(weight, rows_for(weight, count))
    assert max(calls) == calls[-1] == (KERNELS["marlin"], 32)


@pytest.mark.parametrize("layout", [*KERNELS, "tinygemm_cuda"])
def test_unaligned_and_empty_inputs(gpu, quanto_kernels, layout):
    weight = weight_in(layout, gpu)
    for count in (3, 40):
        assert_right_product(weight, rows_for(weight, count + 1).flatten()[1:-511].view(count, 512))
    assert functional.linear(rows_for(weight, 0), weight.to_quanto()).shape == (0, 256)


def test_a_padded_product_can_be_changed_in_place(gpu, quanto_kernels):
    weight = weight_in("awq", gpu)
    inputs = rows_for(weight, 2).requires_grad_()
    functional.linear(inputs, weight.to_quanto()).mul_(2).sum().backward()
    assert_close(inputs.grad, 2 * weight.dequantize().cpu().float().sum(0).expand(2, -1))


def assert_warns_once_and_dequantizes(gpu, layouts, message):
    weights = [weight_in(layout, gpu) for layout in layouts for _ in range(2)]
    inputs, state = rows_for(weights[0], 5), torch.get_rng_state()
    with pytest.warns(QRepackWarning, match=message) as caught:
        outputs = [assert_right_product(weight, inputs) for weight in weights]
    assert len(caught) == 1
    assert torch.equal(state, torch.get_rng_state())
    for weight, output in zip(weights, outputs, strict=True):
        assert_same_bits(output, inputs @ weight.dequantize().t())


@pytest.mark.parametrize("error", [RuntimeError("x" * 9000 + "fatal error: cusparse.h"), ImportError("cusparse.h")])
def test_an_extension_that_does_not_build_or_load(gpu, first_use, monkeypatch, error):
    attempts = []

    def load(_):
        attempts.append(error)
        raise error

    monkeypatch.setattr(trust, "why_no_toolchain", lambda: None)
    monkeypatch.setattr(type(get_extension("quanto_cuda")), "lib", property(load))
    assert_warns_once_and_dequantizes(gpu, KERNELS, r"cusparse\.h")
    assert len(attempts) == 1


def test_a_layout_that_was_asked_for_runs_without_a_compiler(gpu, first_use, monkeypatch):
    monkeypatch.setattr(cpp_extension, "CUDA_HOME", None)
    assert_warns_once_and_dequantizes(gpu, KERNELS, "no nvcc")


@pytest.mark.parametrize("layout", ["awq", "marlin8"])
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda output: output.roll(1, -1), "results differ"),
        (lambda output: output * (1 if len(output) < 200 else torch.nan), "results differ"),
        (lambda output: -output if 128 < len(output) <= 192 else output, "results differ"),
        (lambda output: output.view(7, -1), "RuntimeError.*invalid for input"),
    ],
)
def test_a_matmul_that_is_wrong(gpu, first_use, quanto_kernels, monkeypatch, layout, fault, message):
    kernel = getattr(quanto_kernels, KERNELS[layout])
    monkeypatch.setattr(quanto_kernels, KERNELS[layout], lambda *arguments: fault(kernel(*arguments)))
    assert_warns_once_and_dequantizes(gpu, [layout], message)


@pytest.mark.parametrize("layout", KERNELS)
@pytest.mark.parametrize("is_checked", [False, True])
def test_a_cuda_graph(gpu, first_use, quanto_kernels, layout, is_checked):
    weight, graph = weight_in(layout, gpu), torch.cuda.CUDAGraph()
    tensor, inputs = weight.to_quanto(), rows_for(weight, 4)
    assert_right_product(weight, inputs) if is_checked else inputs @ weight.dequantize().t()  # cuBLAS starts here.
    with torch.cuda.graph(graph):
        output = functional.linear(inputs, tensor)
    inputs.neg_()
    graph.replay()
    assert_close(output, inputs.cpu().float() @ weight.dequantize().cpu().float().t())
    assert bool(trust._verdicts) == is_checked


@pytest.mark.parametrize("layout", KERNELS)
def test_a_gpu_that_is_not_the_current_one(second_gpu, quanto_kernels, layout):
    weight = weight_in(layout, second_gpu)
    assert_right_product(weight, rows_for(weight, 4))
