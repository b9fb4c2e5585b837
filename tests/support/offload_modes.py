"""Every way to offload. A subclass provides the fixtures `device`, `traffic` and `memory_in_use`."""

import copy
from functools import partial

import accelerate
import diffusers
import peft
import pytest
import torch
import transformers
from optimum import quanto
from safetensors.torch import load, save
from torch import nn
from torch.utils.checkpoint import checkpoint as recomputed

import qrepack
from qrepack import PackedWeight, QRepackError

from .checkpoints import assert_holds, write_shards
from .libraries import flux_output, tiny_flux, tiny_llama
from .models import checkpoint_of, layout_of, loaded, on_meta, output_of
from .weights import assert_same_bits, assert_same_state

DEPTH = 8


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        blocks = (nn.Sequential(nn.LayerNorm(256), nn.Linear(256, 256), nn.Linear(256, 256)) for _ in range(DEPTH))
        self.blocks, self.order, self.recomputes = nn.ModuleList(blocks).bfloat16(), range(DEPTH), False
        # Without a layer outside its lists, diffusers does not wait for a streamed block's upload.
        self.norm = nn.LayerNorm(256, dtype=torch.bfloat16)

    def forward(self, values):
        values = self.norm(values)
        for block in map(self.blocks.__getitem__, self.order):
            values = values + (recomputed(block, values, use_reentrant=False) if self.recomputes else block(values))
        return values


def run(model, device):
    return output_of(model, torch.linspace(-1, 1, 512).view(2, 256).to(model.norm.weight.dtype).to(device)).cpu()


def places_for(device):
    return {"norm": device} | {f"blocks.{number}": (device, "cpu", "disk")[number % 3] for number in range(DEPTH)}


def size_of(model):
    parts = [PackedWeight.from_quanto(p) if isinstance(p, quanto.QTensor) else p for p in model.parameters()]
    return sum(part.nbytes for part in parts)


class Denoiser(diffusers.DiffusionPipeline):
    model_cpu_offload_seq = "encoder->transformer"

    def __init__(self, encoder, transformer):
        self.register_modules(encoder=encoder, transformer=transformer)

    def __call__(self):
        device = self._execution_device
        with torch.no_grad():
            text = self.encoder(torch.arange(6)[None].to(device)).logits
        return torch.cat([text.flatten().cpu(), *(flux_output(self.transformer, device).flatten().cpu() for _ in "ab")])


class QuantizedFlux(quanto.QuantizedDiffusersModel):
    base_class = diffusers.FluxTransformer2DModel


def dispatch(model, device, folder):
    accelerate.dispatch_model(model, places_for(device), offload_dir=folder)


def group_offload(model, device, _, **options):
    diffusers.hooks.apply_group_offloading(model, device, **options)


MODES = {
    "cpu_offload": lambda model, device, _: accelerate.cpu_offload(model, device),
    "with buffers": lambda model, device, _: accelerate.cpu_offload(model, device, offload_buffers=True),
    "preloaded": lambda model, device, _: accelerate.cpu_offload(model, device, preload_module_classes=["Sequential"]),
    "disk_offload": lambda model, device, folder: accelerate.disk_offload(model, folder, device),
    "dispatch_model": dispatch,
    "cpu_offload_with_hook": lambda model, device, _: accelerate.cpu_offload_with_hook(model, device),
    "block groups": partial(group_offload, offload_type="block_level", num_blocks_per_group=2),
    "leaf groups": partial(group_offload, offload_type="leaf_level"),
    "streamed blocks": partial(group_offload, offload_type="block_level", num_blocks_per_group=1, use_stream=True),
    "streamed leaves": partial(group_offload, offload_type="leaf_level", use_stream=True, record_stream=True),
    "pinned late": partial(group_offload, offload_type="leaf_level", use_stream=True, low_cpu_mem_usage=True),
    "qrepack": lambda model, device, _: qrepack.offload(model, device, max_memory=size_of(model) // 2),
}


class OffloadModes:
    @pytest.fixture(params=["qint4", "qint8"])
    def checkpoint(self, request):
        return checkpoint_of(Stack(), request.param)

    @pytest.fixture
    def model(self, checkpoint):
        return loaded(checkpoint, Stack).requires_grad_(False)

    @pytest.fixture
    def expected(self, checkpoint, device):
        return run(loaded(checkpoint, Stack, device).requires_grad_(False), device)

    @pytest.mark.parametrize("mode", MODES)
    @pytest.mark.parametrize("is_stock", [False, True])
    def test_outputs_are_those_of_the_resident_model(self, checkpoint, expected, device, tmp_path, mode, is_stock):
        with qrepack.disable_optimizations():  # Otherwise a stock weight has lost bits of its shifts.
            stock = loaded(checkpoint, Stack, requantize=quanto.requantize)
        model = (qrepack.patch() and stock if is_stock else loaded(checkpoint, Stack)).requires_grad_(False)
        MODES[mode](model, device, tmp_path / "offload")
        for context in (torch.no_grad, torch.inference_mode, torch.no_grad):
            with context():
                assert_same_bits(run(model, device), expected)
        weight = model.blocks[1][1].weight
        assert isinstance(weight, quanto.QTensor)
        assert weight.device != device or mode in ("qrepack", "cpu_offload_with_hook")
        qrepack.save(model, tmp_path / "saved")
        qrepack.load(again := on_meta(Stack), tmp_path / "saved")
        assert_holds(again, checkpoint)

    def test_removing_accelerates_hooks_restores_the_model(self, model, checkpoint, device):
        before = run(model, "cpu")
        accelerate.hooks.remove_hook_from_submodules(accelerate.cpu_offload(model, device))
        assert_holds(model, checkpoint)
        assert_same_bits(run(model, "cpu"), before)

    def test_set_module_tensor_to_device(self, model, checkpoint, device):
        name, weight = "blocks.0.1.weight", model.blocks[0][1].weight
        for target, value in ((device, None), ("meta", None), ("cpu", weight)):
            accelerate.utils.set_module_tensor_to_device(model, name, target, value)
            assert PackedWeight.from_quanto(model.get_parameter(name)).device == torch.device(target)
        assert_holds(model, checkpoint)

    def test_group_offloading_to_disk_names_another_mode(self, model, checkpoint, device, tmp_path):
        with pytest.raises(QRepackError, match="disk_offload"):
            group_offload(model, device, None, offload_type="leaf_level", offload_to_disk_path=str(tmp_path))
        assert_holds(model, checkpoint)

    @pytest.mark.parametrize("mode", ["model", "model, wrapped", "sequential", "group", "qrepack"])
    @pytest.mark.parametrize("qtype", ["qint4", "qint8"])
    def test_pipelines(self, device, mode, qtype):
        saved = [(checkpoint_of(build(), qtype, exclude="lm_head"), build) for build in (tiny_llama, tiny_flux)]
        expected = Denoiser(*(loaded(*part, device).eval() for part in saved))()
        encoder, transformer = (loaded(*part).eval() for part in saved)
        if "wrapped" in mode:
            qrepack.patch()
        pipeline = Denoiser(encoder, QuantizedFlux(transformer) if "wrapped" in mode else transformer)
        if mode == "qrepack":
            qrepack.offload(pipeline, device, max_memory=int(0.8 * (size_of(encoder) + size_of(transformer))))
        elif mode == "group":
            pipeline.enable_group_offload(device, offload_type="leaf_level")
        else:
            getattr(pipeline, f"enable_{mode.partition(',')[0]}_cpu_offload")(device=device)
        for _ in range(2):
            with torch.inference_mode():
                assert_same_bits(pipeline(), expected)

    @pytest.mark.parametrize("source", ["checkpoint", "folder"])
    def test_load_offloads_to_the_cpu_and_the_disk(self, checkpoint, expected, device, tmp_path, source):
        places = places_for(device)
        folder, model = tmp_path / "offload" if source == "folder" else None, on_meta(Stack).requires_grad_(False)
        qrepack.load(model, write_shards(tmp_path, checkpoint), device_map=places, offload_folder=folder)
        for path in tmp_path.glob("*.safetensors") if folder else ():
            path.write_bytes(b"")
        assert [block[1].weight.is_meta for block in model.blocks[:3]] == [False, True, True]
        assert_same_bits(run(model, device), expected)
        qrepack.save(model, tmp_path, overwrite=bool(folder))  # The emptied files are no longer a quantized model.
        assert_same_bits(run(model, device), expected)
        with pytest.raises(qrepack.CheckpointError, match="offloaded"):
            qrepack.load(model, tmp_path)
        qrepack.load(again := on_meta(Stack), tmp_path)
        assert_holds(again, checkpoint)

    @pytest.mark.parametrize(
        "places", [{"": "disk"}, {"model": "disk", "lm_head": "device"}, {"model": "device", "lm_head": "cpu"}]
    )
    def test_offloaded_ties(self, device, tmp_path, places):
        checkpoint, tokens = checkpoint_of(original := tiny_llama(), exclude="lm_head"), torch.arange(6)[None]
        qrepack.save(original, tmp_path)
        runner = device if "device" in places.values() else "cpu"
        places = {name: device if place == "device" else place for name, place in places.items()}
        model = qrepack.from_pretrained(transformers.AutoModelForCausalLM, tmp_path, device_map=places)
        resident = loaded(checkpoint, tiny_llama, runner)
        assert_same_bits(*(output_of(each, tokens.to(runner)).logits for each in (model, resident)))

    @pytest.mark.parametrize("blocks", [1.1, 2.1, 5.1, DEPTH + 1])
    def test_a_step_uploads_only_what_is_not_resident(self, model, expected, device, traffic, blocks):
        block = size_of(loaded(checkpoint_of(Stack(), model.blocks[0][1].weight.qtype), Stack, device).blocks) // DEPTH
        handle = qrepack.offload(model, device, max_memory=(budget := int(blocks * block)))
        streamed = (DEPTH - max(0, int(blocks) - 2)) * block if blocks < DEPTH else 0
        inputs = torch.linspace(-1, 1, 512).view(2, 256).bfloat16().to(device)
        for _ in range(3):
            before = handle.bytes_moved
            with traffic() as moved:
                output = output_of(model, inputs)
            assert_same_bits(output, expected)
            assert (moved["up"], moved["down"]) == (handle.bytes_moved - before, 0)
            assert streamed - 2 * block <= moved["up"] <= 1.05 * streamed
        assert handle.peak_resident_bytes <= budget
        with traffic() as moved:
            model.state_dict()
            handle.remove()
        assert moved["down"] == 4 * DEPTH * 2  # The activations' scales, which are buffers.

    @pytest.mark.parametrize("recomputes", [False, True])
    def test_adapters_train_within_the_budget(self, checkpoint, device, traffic, memory_in_use, recomputes):
        def train(place):
            torch.manual_seed(0)
            config = peft.LoraConfig(r=2, target_modules=["1"], exclude_modules=["blocks.1"], init_lora_weights=False)
            model = peft.inject_adapter_in_model(config, loaded(checkpoint, Stack))
            model.recomputes = recomputes
            optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.01)
            start, handle = memory_in_use(), place(model)
            inputs = torch.ones(1, 256).bfloat16().to(device)
            for _ in range(2):
                with traffic() as moved:
                    loss = model(inputs).float().square().mean()
                    held = memory_in_use() - start
                    loss.backward()
                optimizer.step()
                optimizer.zero_grad()
            return model, handle, moved, held

        resident, _, _, whole = train(lambda model: model.to(device))
        budget = size_of(resident) // 2
        model, handle, moved, held = train(lambda model: qrepack.offload(model, device, max_memory=budget))
        assert_same_state(model.state_dict(), resident.state_dict())
        assert handle.peak_resident_bytes <= budget
        assert held <= whole - size_of(resident) + budget * 1.05  # Autograd keeps no weight on the device.
        assert moved["down"] == 0
        assert moved["up"] <= 2 * 1.05 * size_of(resident)

    def test_a_changed_order_and_an_error_are_survived(self, model, checkpoint, device):
        resident = loaded(checkpoint, Stack, device).requires_grad_(False)
        qrepack.offload(model, device, max_memory=size_of(model) // 3)
        for order in (range(DEPTH), [3, 3, 0, 7, 1, 0], [0, 1, 2, 99], range(DEPTH)[::-1], range(DEPTH)):
            model.order = resident.order = order
            if 99 in order:
                with pytest.raises(IndexError):
                    run(model, "cpu")
            else:
                assert_same_bits(run(model, "cpu"), run(resident, device))
        weights = [
            torch.cat([block[0].weight + 1 for block in each.blocks] + [block[1].bias for block in each.blocks])
            for each in (model, resident)
        ]
        assert_same_bits(*weights)

    def test_writes_outlast_unloading_and_removal(self, model, checkpoint, device):
        resident, other = (
            loaded(checkpoint, Stack, device).requires_grad_(False),
            checkpoint_of(Stack(), checkpoint.map["blocks.0.1"]["weights"]),
        )
        parameters, change = list(model.parameters()), torch.randn(256, 256).bfloat16().to(device)
        with qrepack.offload(model, device, max_memory=size_of(model) // 2):
            earlier = model.state_dict()["blocks.0.1.weight._scale"]
            for each in (model, resident):
                each.load_state_dict({k: v for k, v in other.state.items() if k.startswith("blocks.7")}, strict=False)
                for block in each.blocks:
                    block[1].weight.data += change
                    block[0].weight.data *= 2
                    block[0].bias[:3] = 1
            assert_same_bits(run(model, device), run(resident, device))
            assert_same_state(load(save({k: v.cpu() for k, v in model.state_dict().items()})), resident.state_dict())
            assert_same_bits(earlier, checkpoint.state["blocks.0.1.weight._scale"])
        assert all(old is new and new.is_cpu for old, new in zip(parameters, model.parameters(), strict=True))
        assert layout_of(model.blocks[0][1].weight) == layout_of(resident.cpu().blocks[0][1].weight)
        assert_same_state(model.state_dict(), resident.state_dict())
        assert_same_bits(run(copy.deepcopy(model), "cpu"), run(resident, "cpu"))

    @pytest.mark.parametrize(("qtype", "dtype"), [("qint4", "float16"), ("qfloat8", "float16"), ("qint8", "float32")])
    def test_other_layouts_and_autocast(self, device, qtype, dtype):
        checkpoint = checkpoint_of(Stack().to(getattr(torch, dtype)), qtype)
        model, resident = (loaded(checkpoint, Stack, place).requires_grad_(False) for place in ("cpu", device))
        autocast = torch.autocast(device.type, torch.bfloat16, enabled=dtype == "float32" and device.type == "cuda")
        with qrepack.offload(model, device, max_memory=size_of(model) // 2), autocast:
            assert_same_bits(run(model, device), run(resident, device))

    def test_earlier_aliases_outlast_an_assignment(self, checkpoint, device):
        model = qrepack.to_device(loaded(checkpoint, Stack, requantize=quanto.requantize), "cpu").requires_grad_(False)
        with qrepack.offload(model, device, max_memory=size_of(model) // 2):
            before = run(model, device)
            for name in ("weight", "bias"):
                first, second = (getattr(block[1], name) for block in model.blocks[:2])
                first.data, second.data = second.data, first.data
                assert not torch.equal(run(model, device), before)
                first.data, second.data = second.data, first.data
                assert_same_bits(run(model, device), before)

    def test_an_assignment_leaves_an_earlier_state_dict_alone(self, model, checkpoint, device):
        with qrepack.offload(model, device):
            earlier = model.state_dict()
            for parameter in model.blocks[0].parameters():
                parameter.data = torch.randn(parameter.shape).to(parameter.dtype).to(device)
            assert_same_state(earlier, checkpoint.state)

    def test_an_optimizer_from_before_still_trains(self, checkpoint, device):
        model = loaded(checkpoint, Stack).eval()
        optimizer = torch.optim.SGD([model.norm.bias], lr=1)
        with qrepack.offload(model, device, max_memory=size_of(model) // 2):
            model(torch.ones(1, 256, dtype=torch.bfloat16)).sum().backward()
            optimizer.step()
        assert model.norm.bias.any()
        assert all(parameter.grad.is_cpu for parameter in model.parameters())

    def test_a_language_model_generates_and_keeps_its_tie(self, device, tmp_path):
        checkpoint, tokens = checkpoint_of(tiny_llama(), exclude="lm_head"), torch.arange(6)[None].to(device)
        model, resident = (loaded(checkpoint, tiny_llama, place).eval() for place in ("cpu", device))
        with qrepack.offload(model, device, max_memory=size_of(model) - 1000):
            assert model.lm_head.weight is model.model.embed_tokens.weight
            assert_same_bits(*(each.generate(tokens, max_new_tokens=3, do_sample=False) for each in (model, resident)))
            qrepack.save(model, tmp_path)
        assert model.lm_head.weight is model.model.embed_tokens.weight
        again = qrepack.from_pretrained(transformers.AutoModelForCausalLM, tmp_path)
        assert again.config.tie_word_embeddings
        assert_holds(again, checkpoint)

    def test_any_module(self, device):
        layers = [
            nn.Conv2d(3, 8, 3),
            nn.BatchNorm2d(8),
            nn.Conv2d(8, 8, 3),
            nn.Flatten(2),
            nn.TransformerEncoderLayer(16, 2, 32, 0),
        ]
        model, inputs = nn.Sequential(*layers).requires_grad_(False), torch.randn(2, 3, 8, 8).to(device)
        resident = copy.deepcopy(model).to(device)
        with qrepack.offload(model, device, max_memory=size_of(model)):
            assert_same_bits(model(inputs), resident(inputs))
        assert_same_state(model.state_dict(), resident.state_dict())

    def test_what_is_refused(self, model, checkpoint, device):
        with pytest.raises(QRepackError, match=r"at least [\d,]+") as refusal:
            qrepack.offload(model, device, max_memory="1kB")
        needed = int(str(refusal.value).split("at least ")[1].split()[0].replace(",", ""))
        with qrepack.offload(model, device, max_memory=needed) as handle:
            assert model.to(device) is model
            for attempt in (
                model.cpu,
                model.half,
                partial(copy.deepcopy, model),
                partial(qrepack.offload, model, device),
            ):
                with pytest.raises(QRepackError, match="remove"):
                    attempt()
            with pytest.raises(QRepackError, match="offloaded"):
                qrepack.requantize(model, *checkpoint)
        assert handle.peak_resident_bytes == needed
        assert_holds(model, checkpoint)
        with pytest.raises(QRepackError, match="hooks"):
            qrepack.offload(accelerate.cpu_offload(model, device), device)

    def test_a_failure_while_setting_up_leaves_the_model_whole(self, model, checkpoint, device, monkeypatch):
        def out_of_memory(*_):
            raise torch.OutOfMemoryError

        before = run(model, "cpu")
        monkeypatch.setattr("qrepack._offload.offload.attach", out_of_memory)
        with pytest.raises(torch.OutOfMemoryError):
            qrepack.offload(model, device)
        assert_same_bits(run(model, "cpu"), before)
        assert_holds(model, checkpoint)
