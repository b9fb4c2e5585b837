import pytest
import torch

from qrepack import LayoutError
from qrepack._runtime import native
from qrepack._weight import grids
from qrepack._weight.guide import Guide, guided_weight, slabs_of
from qrepack._weight.scheme import Scheme

SCHEMES = [Scheme("qint4", 32), Scheme("qint4", 96), Scheme("qint2", 64), Scheme("qint4", 64, has_zero_points=True)]


def layer(rows=37, columns=192, dtype=torch.bfloat16):
    return torch.randn(rows, columns).to(dtype), torch.randn(columns).mul(2).exp()


def error_of(rounded, values, importance):
    return float(((rounded.float() - values.float()).square().flatten(1) * importance).sum())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_fit_beats_the_extremes(scheme, dtype):
    values, importance = layer(dtype=dtype)
    plain = guided_weight(values, scheme, None, "layer")
    fitted = guided_weight(values, scheme, Guide(importance), "layer")
    assert [(part.shape, part.dtype) for part in fitted.tensors()] == [(p.shape, p.dtype) for p in plain.tensors()]
    assert error_of(fitted.dequantize(), values, importance) < 0.7 * error_of(plain.dequantize(), values, importance)


@pytest.mark.parametrize("is_symmetric", [False, True])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_every_instruction_set_gives_the_same_grids_and_torch_as_good_ones(scheme, is_symmetric, monkeypatch):
    values, importance = layer()
    found = []
    for isa in native.lib.supported_isas():
        with native.forced_isa(isa):
            found.append(grids.fit_grid(values, scheme, importance, is_symmetric=is_symmetric))
    assert all(all(map(torch.equal, grid, found[0])) for grid in found)
    monkeypatch.setattr(grids, "_LARGEST_NATIVE_GROUP", 0)
    by_torch = grids.fit_grid(values, scheme, importance, is_symmetric=is_symmetric)
    errors = [error_of(grids.values_on(grid, values, scheme), values, importance) for grid in (found[0], by_torch)]
    assert errors[0] == pytest.approx(errors[1], rel=0.01)
    if is_symmetric and scheme.has_zero_points:
        assert found[0].offset.unique().tolist() == [8]


@pytest.mark.parametrize("shape", [(37, 192), (50, 3, 3, 3), (33, 700), (1, 192)])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_slabs_are_packed_into_the_weight_that_a_trial_runs(scheme, shape, monkeypatch):
    monkeypatch.setattr(grids, "_CPU_SLAB_VALUES", 1)
    values = torch.randn(shape).bfloat16()
    scheme = scheme if shape[1] == 192 else scheme._replace(group_size=None)
    importance = torch.rand(values[0].numel())
    tried = [grids.values_on(grids.fit_grid(rows, scheme, importance), rows, scheme) for rows in slabs_of(values)]
    assert torch.equal(guided_weight(values, scheme, Guide(importance), "layer").dequantize(), torch.cat(tried))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_constant_groups_and_idle_columns(scheme, dtype):
    values, importance = layer(dtype=dtype)
    values[:3] = torch.tensor([[0.0], [1.5], [-2.0]])
    importance[:96] = 0
    importance[100] = 1e12
    rounded = guided_weight(values, scheme, Guide(importance), "layer").dequantize()
    torch.testing.assert_close(rounded[:3], values[:3], atol=0, rtol=1e-4)
    assert (rounded - values).norm() < (0.7 if scheme.qtype == "qint2" else 0.2) * values.norm()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_values_that_are_not_finite_are_refused(scheme, bad, dtype):
    values, importance = layer(dtype=dtype)
    values[5, 7] = bad
    with pytest.raises(LayoutError, match=r"Cannot quantize up\. .*NaN or infinite"):
        guided_weight(values, scheme, Guide(importance), "up")
