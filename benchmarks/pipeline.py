"""The bytes that `offload` moves for a pipeline shaped like Wan 2.2, for a ControlNet and for a mixture's decoding.

Without a GPU they are counted on the simulated device. With one, the pipeline is timed too, and is run under diffusers'
group offloading and under mmgp, which is optional: `pip install '.[peers]'`.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from optimum import quanto
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

import qrepack
from qrepack._bench.rows import Row, time_beside
from qrepack._bench.timing import in_new_process, medians, seconds_of

from . import Options, flux, host_device

DEVICES = ("cpu", "cuda")
_DEPTHS = {"text_encoder": 4, "transformer": 10, "transformer_2": 10, "vae": 1}
_STEPS = 20
_TOKENS = 1024


class _Copies(TorchDispatchMode):
    """Counts the bytes that go up to a device and come down from it, whichever library sends them."""

    def __init__(self) -> None:
        super().__init__()
        self.counts: Counter[str] = Counter()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if set(types) - {Tensor, nn.Parameter}:
            return NotImplemented
        result = op(*args, **kwargs or {})
        if op in (torch.ops.aten.copy_.default, torch.ops.aten._to_copy.default):
            source = args[1] if op is torch.ops.aten.copy_.default else args[0]
            if source.is_cpu != result.is_cpu and not result.is_meta:
                self.counts["down" if result.is_cpu else "up"] += result.nbytes
        return result


class _Model(nn.Module):
    def __init__(self, depth: int, width: int) -> None:
        super().__init__()
        layer = partial(nn.Linear, width, width, device="meta", dtype=torch.bfloat16)
        self.blocks = nn.ModuleList(nn.Sequential(layer(), nn.Tanh(), layer()) for _ in range(depth))
        # Without a layer outside its lists, diffusers does not wait for a streamed block's upload.
        self.norm = nn.LayerNorm(width, device="meta", dtype=torch.bfloat16)

    def forward(self, values: Tensor) -> Tensor:
        return self.decode(values)

    def decode(self, values: Tensor) -> Tensor:
        values = self.norm(values)
        for block in self.blocks:
            values = values + block(values)
        return values


class _Setting(NamedTuple):
    device: torch.device
    width: int

    def models(self, depths: dict[str, int], library: Any = qrepack, place: Any = "cpu") -> dict[str, _Model]:
        torch.manual_seed(0)
        models = {name: _Model(depth, self.width) for name, depth in depths.items()}
        for model in models.values():
            checkpoint = flux.random_checkpoint(model, "qint8")
            library.requantize(model, checkpoint, flux.quantization_map(model, "qint8"), torch.device(place))
            model.requires_grad_(False).eval()
        return models

    def size_of(self, depth: int) -> int:
        """Each layer has its codes, its scales, its bias and two scales for activations."""
        return depth * 2 * (self.width**2 + 4 * self.width + 4) + 4 * self.width

    def inputs(self, tokens: int = 2) -> Tensor:
        return torch.linspace(-1, 1, tokens * self.width, device="cpu").view(tokens, -1).bfloat16().to(self.device)


class _Image(NamedTuple):
    up: int
    down: int
    held: int  # This is the device memory that is taken while the VAE decodes.


@torch.no_grad()
def _image(models: dict[str, _Model], values: Tensor) -> Tensor:
    values = models["text_encoder"](values)
    for step in range(_STEPS):
        values = models["transformer" if step < _STEPS // 2 else "transformer_2"](values)
    return models["vae"](values)


def _counted_image(models: dict[str, _Model], setting: _Setting, held: Callable[[], int]) -> _Image:
    """Count the second image, by which each library has learned the order of the blocks."""
    inputs, found = setting.inputs(), []
    _image(models, inputs)
    models["vae"].blocks[-1][0].register_forward_hook(lambda *_: found.append(held()))
    with _Copies() as copies:
        _image(models, inputs)
    return _Image(copies.counts["up"], copies.counts["down"], found[0])


def _peers_image(peer: str, setting: _Setting) -> _Image:
    """mmgp changes torch's defaults, so this needs a process of its own."""
    models = setting.models(_DEPTHS, quanto if peer == "mmgp" else qrepack)
    if peer == "mmgp":
        from mmgp import offload

        offload.all(models, pinnedMemory=True, quantizeTransformer=False, verboseLevel=0)
    else:
        from diffusers.hooks import apply_group_offloading

        for model in models.values():
            options = {"offload_type": "block_level", "num_blocks_per_group": 1, "use_stream": True}
            apply_group_offloading(model, setting.device, **options)
    return _counted_image(models, setting, partial(torch.cuda.memory_allocated, setting.device))


def _bytes_beside(what: str, size: int, other: str, other_size: int) -> Row:
    return Row(what, f"{size / 1e6:,.2f} MB", f"{other}: {other_size / 1e6:,.2f} MB", f"{size / other_size:.3f}x")


def _two_denoisers(setting: _Setting, repeats: int) -> Iterator[Row]:
    device, models = setting.device, setting.models(_DEPTHS)
    size, vae = sum(map(setting.size_of, _DEPTHS.values())), setting.size_of(_DEPTHS["vae"])
    budget = setting.size_of(_DEPTHS["transformer"] + 1)
    with qrepack.offload(SimpleNamespace(components=models), device, max_memory=budget) as handle:

        def held() -> int:
            return torch.cuda.memory_allocated(device) if device.type == "cuda" else handle.bytes_held["device"]

        images = {"qrepack": _counted_image(models, setting, held)}
        if device.type == "cuda":
            yield _timed_image(models, setting, size, repeats)
    if device.type == "cuda":
        peers = ["group offloading", *(["mmgp"] if find_spec("mmgp") else [])]
        images |= {peer: in_new_process(_peers_image, peer, setting) for peer in peers}
    for name, image in images.items():
        yield _bytes_beside(f"two denoisers, {name}: uploaded for an image", image.up, "pipeline", size)
        yield _bytes_beside(f"two denoisers, {name}: copied back", image.down, "pipeline", size)
        yield _bytes_beside(f"two denoisers, {name}: taken while the VAE runs", image.held, "VAE", vae)


def _timed_image(models: dict[str, _Model], setting: _Setting, size: int, repeats: int) -> Row:
    device, residents = setting.device, setting.models(_DEPTHS, place=setting.device)
    inputs = setting.inputs(min(_TOKENS, setting.width // 3))
    assert torch.equal(_image(models, inputs), _image(residents, inputs)), "The offloaded pipeline's outputs differ."
    host = torch.empty(size, dtype=torch.uint8, pin_memory=True)
    steps = {
        "offloaded": partial(_image, models, inputs),
        "resident": partial(_image, residents, inputs),
        "copy": partial(torch.empty_like(host, device=device).copy_, host),
    }
    times = medians({name: partial(seconds_of, step, device) for name, step in steps.items()}, repeats)
    floor = times["resident"] + times["copy"]
    return time_beside("two denoisers: an image, with bit-identical outputs", times["offloaded"], "work + copy", floor)


@torch.no_grad()
def _steps_in_turn(what: str, depths: dict[str, int], setting: _Setting) -> Row:
    """Count everything from the first placement on, with a budget for half of the models."""
    models, values = setting.models(depths), setting.inputs()
    size = sum(map(setting.size_of, depths.values()))
    pipeline = SimpleNamespace(components=models)
    with _Copies() as copies, qrepack.offload(pipeline, setting.device, max_memory=size // 2):
        for model in [*models.values()] * _STEPS:
            values = model(values)
    return _bytes_beside(f"{what}: uploaded for {_STEPS} steps", copies.counts["up"], "models", size)


@torch.no_grad()
def _mixture(setting: _Setting) -> Row:
    from transformers import AutoModelForCausalLM, MixtralConfig

    torch.manual_seed(0)
    sizes = {"hidden_size": 128, "intermediate_size": 448, "num_hidden_layers": 4, "vocab_size": 256}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 1}
    config = MixtralConfig(num_local_experts=16, num_experts_per_tok=2, **sizes, **heads)
    model = qrepack.quantize(AutoModelForCausalLM.from_config(config, torch_dtype=torch.bfloat16), "qint8")
    size = model.requires_grad_(False).eval().get_memory_footprint()
    tokens = torch.arange(_STEPS + 1).view(-1, 1, 1).to(setting.device)
    with qrepack.offload(model, setting.device, max_memory=size // 3):
        model(tokens[0], use_cache=False)
        with _Copies() as copies:
            for token in tokens[1:]:
                model(token, use_cache=False)
    return _bytes_beside("2 of 16 experts: uploaded for a token", copies.counts["up"] // _STEPS, "model", size)


def run(options: Options) -> Iterator[Row]:
    is_gpu = options.device.type == "cuda"
    setting = _Setting(options.device, flux.WIDTH) if is_gpu else _Setting(host_device.install(), 128)
    yield from _two_denoisers(setting, options.repeats)
    setting = setting._replace(width=128)  # The ratios below do not depend on it.
    yield _steps_in_turn("a ControlNet and its denoiser", {"controlnet": 4, "transformer": 10}, setting)
    yield _steps_in_turn("two other models that alternate", {"first": 4, "second": 10}, setting)
    yield _steps_in_turn("one model", {"transformer": 10}, setting)
    yield _mixture(setting)
