"""The products of a quantized layer, on any device. A subclass's module provides the fixture `device`."""

import math

import pytest
import torch
from torch.nn import functional

from qrepack._matmul.layout_choice import placed
from qrepack._matmul.table import matmuls_for
from qrepack._tensor.tensor import tensor_for
from qrepack._weight.capabilities import describe
from qrepack._weight.quantizing import quantized

from .libraries import relative_error

TOLERANCES = {torch.bfloat16: 8e-3, torch.float16: 1e-3, torch.float32: 1e-5}
# Each has the qtype, the shape, the group size, and whether there are zero-points.
WEIGHTS = {
    "qint8": ("qint8", (192, 256), None, False),
    "qint8, odd": ("qint8", (131, 75), None, False),
    "qint8, one feature": ("qint8", (1, 300), None, False),
    "e4m3fn": ("qfloat8_e4m3fn", (136, 256), None, False),
    "e4m3fnuz": ("qfloat8_e4m3fnuz", (65, 200), None, False),
    "e5m2": ("qfloat8_e5m2", (130, 33), None, False),
    "qint4": ("qint4", (208, 384), 128, False),
    "qint4, groups of 96": ("qint4", (150, 192), 96, False),
    "qint4, odd": ("qint4", (131, 192), 64, False),
    "qint4, no groups": ("qint4", (77, 100), None, False),
    "qint4, zero-points": ("qint4", (144, 256), 128, True),
    "qint2": ("qint2", (134, 256), 32, False),
}
every_weight = pytest.mark.parametrize("name", WEIGHTS)
every_dtype = pytest.mark.parametrize("dtype", list(TOLERANCES), ids=str)


def weight_named(name, dtype, device, spread=4):
    qtype, shape, group_size, zero_points = WEIGHTS[name]
    # In fp16 a smaller weight's scales for e5m2 would be subnormal.
    return placed(quantized(torch.randn(shape).mul(spread).to(dtype), qtype, group_size, zero_points), device)


def row_counts(weight):
    """Those on both sides of each threshold."""
    matmuls = matmuls_for(weight.layout, weight.traits(), describe(weight.device), True)
    limits = [min(rows, 24) if rows == math.inf else rows for rows, _ in matmuls[:-1]]
    return sorted({1, 2, 3, 5, *limits, *(rows + 1 for rows in limits)})


def exact(input, weight, bias=None):
    return functional.linear(
        input.cpu().double(), weight.dequantize().cpu().double(), None if bias is None else bias.cpu().double()
    )


class ProductsOnADevice:
    @every_weight
    @every_dtype
    def test_both_sides_of_every_threshold(self, device, name, dtype):
        weight = weight_named(name, dtype, device)
        (n, k), tensor = weight.shape, tensor_for(weight)
        for rows in row_counts(weight):
            # One product alone may cancel, and its relative error then has no bound.
            inputs, bias = torch.randn(1 + 16 // n, rows, k).to(device, dtype), torch.randn(n).to(device, dtype)
            found = torch.stack([functional.linear(input, tensor, bias) for input in inputs])
            assert found.dtype == dtype
            assert relative_error(found.cpu(), exact(inputs, weight, bias)) < TOLERANCES[dtype], rows

    @pytest.mark.parametrize("name", ["qint8", "e4m3fn", "qint4", "qint4, odd"])
    @pytest.mark.parametrize("rows", [1, 4, 70])
    def test_strided_and_empty_inputs(self, device, name, rows):
        weight = weight_named(name, torch.bfloat16, device)
        (n, k), tensor = weight.shape, tensor_for(weight)
        base = torch.randn(2 * k + 1, 2 * k + 1).to(device, torch.bfloat16)
        inputs = [
            base[:rows, 1 : k + 1],
            base[1::2, :rows].t(),
            base[0, :k].expand(rows, k),
            base[0, 1::2],
            base[None, :rows, None, :k],
        ]
        for input in inputs:
            found = functional.linear(input, tensor, bias := base[:n, 0])
            assert found.shape == (*input.shape[:-1], n)
            assert relative_error(found.cpu(), exact(input, weight, bias)) < 8e-3
        assert functional.linear(base[:0, :k].expand(rows, 0, k), tensor).shape == (rows, 0, n)

    @every_weight
    @pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
    def test_an_input_that_is_not_finite_spoils_only_its_own_row(self, device, name, value):
        weight = weight_named(name, torch.bfloat16, device)
        for rows in (1, 3, 70):
            (input := torch.randn(rows, weight.shape[1]).bfloat16())[0, 5] = value
            found, expected = functional.linear(input.to(device), tensor_for(weight)).cpu(), exact(input, weight)
            assert torch.equal(found.isfinite(), expected.isfinite())
            is_clear = weight.dequantize().cpu()[:, 5].abs() > 0.5  # Rounding decides the sign of a tiny weight.
            torch.testing.assert_close(found[0, is_clear].double(), expected[0, is_clear], equal_nan=True)

    @pytest.mark.parametrize("name", [name for name in WEIGHTS if name != "qint8, one feature"])
    @pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
    def test_a_huge_input_overflows_only_if_its_output_does(self, device, name, dtype):
        weight = weight_named(name, dtype, device, spread=2**-10)
        for rows in (1, 3, 70):
            input = torch.randn(rows, weight.shape[1]).mul(5e37).to(dtype)
            input[1:2] *= 1e-37
            found, expected = functional.linear(input.to(device), tensor_for(weight)).cpu(), exact(input, weight)
            errors = (found - expected).norm(dim=1) / expected.norm(dim=1)
            assert errors.max() < TOLERANCES[dtype], rows

    @pytest.mark.parametrize("name", ["qint8", "qint4, zero-points"])
    @pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
    @pytest.mark.parametrize("factor", [10, 100, 1000, 10_000])
    def test_an_outlier_does_not_drown_the_other_inputs(self, device, name, dtype, factor):
        qtype, shape, group_size, zero_points = WEIGHTS[name]
        values = torch.randn(shape)
        values[:, 5] = 0  # The outlier then adds nothing, and cannot hide an error in the rest.
        weight = placed(quantized(values.to(dtype), qtype, group_size, zero_points), device)
        for rows in (1, 3, 70):
            input = torch.randn(rows, shape[1])
            input[::2, 5] = factor
            input = input.to(dtype)
            found, expected = functional.linear(input.to(device), tensor_for(weight)).cpu(), exact(input, weight)
            errors = (found - expected).norm(dim=1) / expected.norm(dim=1)
            assert errors.max() < TOLERANCES[dtype], rows

    @pytest.mark.parametrize(("width", "nonzero"), [(7, 7), (256, 6)])
    def test_an_outlier_does_not_drown_a_few_other_inputs(self, device, width, nonzero):
        values = torch.randn(32, width)
        values[:, 5] = 0
        weight = placed(quantized(values.bfloat16(), "qint8", None, False), device)
        input = torch.randn(40, width).bfloat16()
        input[:, 5], input[:, nonzero:] = 10_000, 0
        for rows in (input[:1], input):
            found = functional.linear(rows.to(device), tensor_for(weight)).cpu()
            assert relative_error(found, exact(rows, weight)) < TOLERANCES[torch.bfloat16]

    @pytest.mark.parametrize("name", ["qint8", "e4m3fn", "qint4", "qint2"])
    def test_bfloat16_autocast_keeps_its_range_on_a_float16_weight(self, device, name):
        weight = weight_named(name, torch.float16, device)
        for rows in (1, 1, 3, 70):  # A second call may take a shorter way than the first.
            input = torch.randn(rows, weight.shape[1]).mul(1e5).bfloat16()
            with torch.autocast(device.type, torch.bfloat16):
                found = functional.linear(input.to(device), tensor_for(weight))
            assert found.dtype == torch.bfloat16
            assert relative_error(found.cpu(), exact(input, weight)) < 8e-3, rows

    @pytest.mark.parametrize("name", ["qint8, odd", "qint4", "qint4, odd"])
    @every_dtype
    def test_the_gradients(self, device, name, dtype):
        weight = weight_named(name, dtype, device)
        (n, k), tensor = weight.shape, tensor_for(weight)
        input, bias, gradient = (torch.randn(shape).to(device, dtype) for shape in ((2, 35, k), (n,), (2, 35, n)))
        functional.linear(input.requires_grad_(), tensor, bias.requires_grad_()).backward(gradient)
        wide = gradient.cpu().double()
        assert relative_error(input.grad.cpu(), wide @ weight.dequantize().cpu().double()) < TOLERANCES[dtype]
        assert relative_error(bias.grad.cpu(), wide.sum((0, 1))) < TOLERANCES[dtype]
