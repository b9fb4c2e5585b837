import pytest
import torch
from torch.nn import functional

from qrepack._tensor.cell import weight_of
from qrepack._tensor.tensor import tensor_for
from qrepack._weight.packings import PACKINGS
from qrepack._weight.rows import rows_of, stacked
from qrepack._weight.weight import Weight
from tests.support.weights import assert_same_bits, byte_sample, sample


def weight_in(format, rows, group_size=128, **options):
    if format.bits == 8:
        return weight_of(byte_sample(format.qtype, (rows, 256))).converted(format, torch.device("cpu"))
    stock = sample((rows, 256), group_size, bits=format.bits, **options).stock
    return weight_of(stock).converted(format, torch.device("cpu"))


@pytest.mark.parametrize("options", [{}, {"group_size": None}, {"zero_points": True}], ids=str)
@pytest.mark.parametrize("format", PACKINGS.values(), ids=PACKINGS)
def test_a_lookup_dequantizes_only_its_rows(format, options, monkeypatch):
    rows = 13 * format.multiples[0]  # The last block of tinygemm_cpu is short, and plain bytes are half empty.
    weight = weight_in(format, rows, **options)
    table, values, heights, dequantize = tensor_for(weight), weight.dequantize(), [], Weight.dequantize
    monkeypatch.setattr(Weight, "dequantize", lambda self: heights.append(self.shape[0]) or dequantize(self))
    for indices in ([[rows - 1, 0, 5], [5, rows // 2, 1]], [rows - 2], 3, []):
        for dtype in (torch.int64, torch.int32):
            looked_up = torch.tensor(indices, dtype=dtype)
            assert_same_bits(functional.embedding(looked_up, table), functional.embedding(looked_up, values))
    assert heights == [6, 6, 1, 1, 1, 1]
    for index in (-1, rows, 100 * rows):
        with pytest.raises(IndexError):
            functional.embedding(torch.tensor([0, index]), table)


@pytest.mark.parametrize("group_size", [128, None])
@pytest.mark.parametrize("count", [1, 2, 3, 6])
@pytest.mark.parametrize("qtype", ["qint2", "qint4", "qint8"])
def test_pieces_stack_to_the_whole(qtype, count, group_size):
    weight = weight_in(PACKINGS[f"plain/{qtype}"], 6, group_size)
    pieces = [rows_of(weight, indices) for indices in torch.arange(6).chunk(count)]
    tensors = [torch.cat(parts) for parts in zip(*(piece.tensors() for piece in pieces), strict=True)]
    assert stacked(pieces[0], tensors, count).equals(weight)
