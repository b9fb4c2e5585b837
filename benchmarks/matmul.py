"""One layer's forward from 1 to 512 rows, beside reading its codes, the fastest dense matmul, and other libraries.

qrepack and the floors take turns over more copies of the layer than the cache holds. To hold torch and qrepack to
AVX2, set ATEN_CPU_CAPABILITY=avx2 ONEDNN_MAX_CPU_ISA=AVX2 MKL_ENABLE_INSTRUCTIONS=AVX2 QREPACK_CPU_ISA=avx2.
"""

import copy
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from itertools import cycle, product

import torch
from optimum import quanto
from torch import nn

import qrepack
from qrepack._bench.rows import Row, faster_than, time_beside
from qrepack._bench.stock import compile_unpacking
from qrepack._bench.timing import medians, seconds_of

from . import Options

_SHAPES, _QTYPES = [(3072, 3072), (12288, 3072)], ["qint8", "qfloat8", "qint4"]
_ROUNDS = {1: 61, 8: 31, 64: 15, 512: 9}  # By the number of rows.
_ROTATED_BYTES = 300e6
_PEER_COPIES = 3  # The peers are slow to build, and get only a few rounds.
_HOPELESS = 3  # A dense dtype that is this much slower than the other is timed only once.


def _by_quanto(dense: nn.Sequential, qtype: str) -> nn.Module:
    quanto.quantize(model := copy.deepcopy(dense), weights=qtype)
    quanto.freeze(model)
    return model


def _by_torchao(dense: nn.Sequential) -> nn.Module:
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    quantize_(model := copy.deepcopy(dense), Int8WeightOnlyConfig())
    return model


def _by_bitsandbytes(dense: nn.Sequential) -> nn.Module:
    from bitsandbytes.nn import LinearNF4

    layer = LinearNF4(*dense[0].weight.shape[::-1], compute_dtype=dense[0].weight.dtype).to(dense[0].weight.dtype)
    layer.load_state_dict(dense[0].state_dict())
    return layer.to("cpu").eval()


def _peers(dense: nn.Sequential, qtype: str) -> Iterator[tuple[str, Callable[[], nn.Module]]]:
    """Yield a function that builds each peer's layer, since quanto's cannot be copied."""
    yield "quanto", partial(_by_quanto, dense, qtype)
    if qtype == "qint8" and find_spec("torchao"):
        yield "torchao's int8", partial(_by_torchao, dense)
    if qtype == "qint4" and find_spec("bitsandbytes"):
        yield "bitsandbytes' NF4", partial(_by_bitsandbytes, dense)


def _rotated(model: nn.Module, nbytes: float) -> list[nn.Module]:
    return [copy.deepcopy(model) for _ in range(max(2, round(_ROTATED_BYTES / nbytes)))]


def in_turn(functions: list[Callable[..., object]], *arguments: object) -> Callable[[], float]:
    turns = cycle(functions)
    return lambda: seconds_of(partial(next(turns), *arguments))


def _compare(shape: tuple[int, int], dtype: torch.dtype) -> Iterator[Row]:
    dense, count = nn.Sequential(nn.Linear(shape[1], shape[0], dtype=dtype)), shape[0] * shape[1]
    floats = {kind: _rotated(copy.deepcopy(dense).to(kind), count * kind.itemsize) for kind in (dtype, torch.float32)}
    for qtype in _QTYPES:
        nbytes = count // 2 if qtype == "qint4" else count
        ours = _rotated(qrepack.quantize(copy.deepcopy(dense), qtype), nbytes)
        for layer in ours:  # A layer's first call prepares the later ones.
            layer(torch.randn(1, shape[1]).to(dtype))
        peers = {name: [build() for _ in range(_PEER_COPIES)] for name, build in _peers(dense, qtype)}
        codes = [torch.ones(nbytes // 4).sum for _ in ours]
        for rows, rounds in _ROUNDS.items():
            input = torch.randn(rows, shape[1]).to(dtype)
            floors = {f"dense {kind}".replace("torch.", ""): in_turn(floats[kind], input.to(kind)) for kind in floats}
            first = medians(floors, 2)
            floors = {name: step for name, step in floors.items() if first[name] < _HOPELESS * min(first.values())}
            floors = {"reading the codes": in_turn(codes)} if rows == 1 else floors
            times = medians({"qrepack": in_turn(ours, input), **floors}, rounds)
            what, best = (
                f"{qtype}/{dtype}, {shape[0]} x {shape[1]}, {rows} rows".replace("torch.", ""),
                min(floors, key=times.get),
            )
            yield time_beside(what, times["qrepack"], best, times[best])
            for name, seconds in medians(
                {name: in_turn(peers[name], input) for name in peers}, 3 if rows < 512 else 1
            ).items():
                yield faster_than(what, times["qrepack"], name, seconds)


def run(options: Options) -> Iterator[Row]:
    compile_unpacking(options.device)
    with torch.no_grad():
        for shape, dtype in product(_SHAPES, (torch.bfloat16, torch.float16)):
            yield from _compare(shape, dtype)
