"""What two processes find when they shard quantized models. test_fsdp.py runs this file, and reads its findings."""

import copy
import json
import os
import sys
import traceback
from datetime import timedelta
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from optimum import quanto
from torch import nn
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Shard

import qrepack
from qrepack._tensor.cell import weight_of

from .models import checkpoint_of, layout_of, loaded
from .weights import assert_same_bits

QTYPES = ["qint8", "qfloat8", "qint4", "qint2"]


class Lora(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base, dtype = base.requires_grad_(False), base.weight.dtype
        self.down = nn.Linear(base.in_features, 4, bias=False, dtype=dtype)
        self.up = nn.Linear(4, base.out_features, bias=False, dtype=dtype)

    def forward(self, input):
        return self.base(input) + self.up(self.down(input))


def layers(dtype=torch.bfloat16):
    """The last two have no groups, and the last gives each process an odd number of rows."""
    return nn.Sequential(nn.Linear(256, 384), nn.Linear(384, 96), nn.Linear(96, 64), nn.Linear(64, 6)).to(dtype)


def convolutions():
    return nn.Sequential(nn.Conv2d(3, 32, 3), nn.Conv2d(32, 6, 3))


def quantized(qtype, build=layers):
    torch.manual_seed(0)
    return loaded(checkpoint_of(build(), qtype), build)


def with_lora(qtype, dtype=torch.bfloat16):
    return nn.Sequential(*map(Lora, quantized(qtype, partial(layers, dtype))))


def shard(model, **options):
    mesh = dist.init_device_mesh("cpu", (2,))
    for module in [*model, model]:
        fully_shard(module, mesh=mesh, **options)
    return model


def batch(step=0, dtype=torch.bfloat16):
    return torch.randn(8, 256, generator=torch.Generator().manual_seed(2 * step + dist.get_rank())).to(dtype)


def train(model, dtype=torch.bfloat16):
    optimizer = torch.optim.SGD([parameter for parameter in model.parameters() if parameter.requires_grad], lr=0.02)
    for step in range(3):
        model(batch(step, dtype)).float().square().mean().log().backward()
        optimizer.step()
        optimizer.zero_grad()


def held_bytes(weight):
    return sum(tensor.untyped_storage().nbytes() for tensor in weight_of(weight).tensors())


def trains_like_ddp(qtype, dtype=torch.bfloat16, **options):
    start, expected, model = (with_lora(qtype, dtype) for _ in range(3))
    train(nn.parallel.DistributedDataParallel(expected, init_sync=False), dtype)
    train(shard(model, **options), dtype)
    for name, parameter in expected.named_parameters():
        assert_same_bits(model.get_parameter(name).full_tensor(), parameter.detach() + 0, name)
        assert parameter.isfinite().all()
        assert torch.equal(parameter, start.get_parameter(name)) != parameter.requires_grad


def write_a_step(model):
    """An optimizer refuses quantized weights, and so does a write while they have gradients."""
    model(batch()).float().square().mean().log().backward()
    with pytest.raises(qrepack.QRepackError, match="Train adapters"):
        torch.optim.SGD(model.parameters(), lr=0.02).step()
    for parameter in model.parameters():
        gradient, parameter.grad = parameter.grad, None
        parameter.detach().add_(gradient.sign(), alpha=-0.06)


def trains_the_quantized_weights_like_ddp(qtype):
    model, expected = shard(quantized(qtype)), quantized(qtype)
    write_a_step(model)
    write_a_step(nn.parallel.DistributedDataParallel(expected, init_sync=False))
    runs_like(model, expected, batch())
    assert not torch.equal(expected[-1].weight, quantized(qtype)[-1].weight)


def keeps_its_qtype():
    weight = shard(quantized("qint4"))[-1].weight.detach()
    with pytest.raises(qrepack.LayoutError, match="before `fully_shard`"):
        weight.add_(1e-6)


def holds_half(qtype):
    whole, model = with_lora(qtype), shard(with_lora(qtype))
    seen = []
    for layer in model:
        layer.base.register_forward_hook(lambda base, *_: seen.append((base.weight, layout_of(base.weight))))
    train(model)
    for layer, original, (gathered, layout) in zip(model, whole, seen[:4], strict=True):
        assert layout == layout_of(original.base.weight)
        assert held_bytes(gathered) == 0
        assert layer.base.weight.to_local().rows.qtype == original.base.weight.qtype
    held = sum(held_bytes(layer.base.weight.to_local().rows) for layer in model)
    packed = sum(weight_of(layer.base.weight).repack("plain").nbytes for layer in whole)
    assert packed / 2 <= held < 0.501 * packed
    assert all(layer.base.weight.to_local().rows._cell.mirror() is None for layer in model)


def runs_like(model, expected, input):
    with torch.no_grad():
        for _ in range(2):
            assert_same_bits(model(input), expected(input))


def mixed_precision(qtype):
    model = shard(with_lora(qtype, torch.float32), mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    runs_like(model, with_lora(qtype, torch.float32).bfloat16(), batch())
    train(model)


def inference_after_a_cast(qtype):
    model, expected = shard(quantized(qtype)).float(), quantized(qtype).float()
    with torch.inference_mode():
        runs_like(model, expected, batch(dtype=torch.float32))


def filled_after_sharding(qtype):
    model, expected = shard(quantized(qtype).to("meta")).to_empty(device="cpu"), shard(quantized(qtype))
    model.load_state_dict(expected.state_dict())
    runs_like(model, expected, batch())


def stock_weights_and_convolutions():
    for qtype in ("qint8", "qint4"):
        expected = quantized(qtype, convolutions)
        torch.manual_seed(0)
        checkpoint_of(model := convolutions(), qtype)
        runs_like(shard(model), expected, torch.randn(1, 3, 8, 8))


def tied_embedding():
    def build():
        model = nn.Sequential(nn.Embedding(64, 256), nn.Linear(256, 64, bias=False)).bfloat16()
        model[1].weight = model[0].weight
        return model

    torch.manual_seed(0)
    state, entries = checkpoint_of(nn.Sequential(nn.Identity(), build()[1]), "qint4")
    state |= {key.replace("1", "0"): value for key, value in state.items()}
    qrepack.requantize(model := build(), state, entries | {"0": entries["1"]})
    expected = copy.deepcopy(model)
    runs_like(fully_shard(model, mesh=dist.init_device_mesh("cpu", (2,))), expected, torch.tensor([[5, 63, 0]]))


def distributed_checkpoint(qtype):
    model, resumed = shard(with_lora(qtype)), shard(with_lora(qtype))
    train(model)
    dcp.save(model.state_dict(), checkpoint_id=qtype)
    dcp.load(state := resumed.state_dict(), checkpoint_id=qtype)
    resumed.load_state_dict(state)
    runs_like(resumed, model, batch())


def bad_shapes():
    def odd():
        return nn.Sequential(nn.Linear(256, 7)).bfloat16()

    with pytest.raises(qrepack.LayoutError, match=r"out_features=7.*7 rows.*2 processes.*ignored_params"):
        shard(quantized("qint8", odd))
    model = quantized("qint8", odd)
    runs_like(shard(model, ignored_params={model[0].weight}), quantized("qint8", odd), batch())
    with pytest.raises(qrepack.LayoutError, match=r"Shard\(0\)"):
        shard(quantized("qint8"), shard_placement_fn=lambda parameter: Shard(parameter.ndim - 1))


def refusals():
    expected, model, floats = quantized("qint8"), shard(quantized("qint8")), shard(layers())
    qrepack.save(expected, folder := f"saved{dist.get_rank()}")
    unfrozen = layers()
    quanto.quantize(unfrozen, weights="qint8")
    fully_shard(unfrozen, mesh=dist.init_device_mesh("cpu", (2,)))
    calls = [
        lambda: qrepack.save(model, "sharded"),
        lambda: qrepack.load(model, folder),
        lambda: qrepack.load(floats, folder),
        lambda: qrepack.quantize(floats, "qint8"),
        lambda: qrepack.widen(model, "float"),
        lambda: qrepack.offload(model, "cpu"),
        lambda: model.load_state_dict(expected.state_dict()),
        lambda: quanto.quantize(floats, weights="qint8"),
        lambda: quanto.freeze(unfrozen),
    ]
    for call in calls:
        for layer in model:
            layer.unshard()
        with qrepack.patch(), pytest.raises(qrepack.QRepackError, match=r"is sharded.*`fully_shard`"):
            call()
    assert not Path("sharded").exists()
    runs_like(model, expected, batch())
    assert floats(batch()).shape == (8, 6)


CHECKS = {
    **{f"{check.__name__}-{q}": partial(check, q) for check in (trains_like_ddp, holds_half) for q in QTYPES},
    "trains_the_quantized_weights_like_ddp": partial(trains_the_quantized_weights_like_ddp, "qint8"),
    "keeps_its_qtype": keeps_its_qtype,
    "trains_like_ddp-float32": partial(trains_like_ddp, "qint4", torch.float32),
    "trains_like_ddp-no_reshard": partial(trains_like_ddp, "qint4", reshard_after_forward=False),
    "trains_like_ddp-offload": partial(trains_like_ddp, "qint4", offload_policy=CPUOffloadPolicy(pin_memory=False)),
    **{
        f"{check.__name__}-{qtype}": partial(check, qtype)
        for check in (mixed_precision, inference_after_a_cast, filled_after_sharding, distributed_checkpoint)
        for qtype in ("qint8", "qint4")
    },
    **{check.__name__: check for check in (stock_weights_and_convolutions, tied_embedding, bad_shapes, refusals)},
}


def run(rank, folder):
    os.chdir(folder)
    torch.set_num_threads(1)
    dist.init_process_group("gloo", Path("rendezvous").absolute().as_uri(), timedelta(seconds=60), 2, rank)
    failures = {}
    for name, check in CHECKS.items():
        torch.manual_seed(0)
        try:
            failures[name] = check()
        except (Exception, pytest.fail.Exception):
            failures[name] = traceback.format_exc()
    Path(f"{rank}.json").write_text(json.dumps(failures))
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    # Forking saves importing everything twice more.
    torch.multiprocessing.start_processes(run, (sys.argv[1],), nprocs=2, start_method="fork")
