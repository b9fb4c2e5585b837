"""Several models under one `offload`. A subclass provides the fixtures `device`, `traffic` and `memory_in_use`.

A device that cannot count its copies or its memory gives None for those two, and the handle's own figures are checked.
"""

import copy
import gc
import re
import threading
import weakref
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from functools import cache
from types import SimpleNamespace

import peft
import pytest
import torch
import transformers
from torch import nn

import qrepack
from qrepack import QRepackError
from qrepack._runtime.weightless import weightless

from .weights import assert_same_bits, assert_same_state

WIDTH = 128
BLOCK = WIDTH * WIDTH + 2 * WIDTH * 2  # These are a qint8 layer's codes, scales and bias.
SCALES = 4  # Each layer also has two buffers, for its activations.


class Net(nn.Module):
    def __init__(self, depth):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(depth))
        self.bfloat16()

    def forward(self, values):
        return self.decode(values)

    def decode(self, values):
        for layer in self.layers:
            values = values + layer(values)
        return values * 0.5

    encode = decode


def net(depth, seed=0, has_adapter=False):
    torch.manual_seed(seed)
    model = qrepack.quantize(Net(depth), "qint8").requires_grad_(False).eval()
    return with_adapter(model) if has_adapter else model


def with_adapter(model, name="default"):
    torch.manual_seed(0)
    config = peft.LoraConfig(r=1, target_modules=["0", "1"], init_lora_weights=False)
    return peft.inject_adapter_in_model(config, model, name)


def size_of(depth):
    return depth * (BLOCK + SCALES)


def pipeline_of(**components):
    return SimpleNamespace(components=components, **components)


def inputs_on(device):
    return torch.linspace(-1, 1, 2 * WIDTH).view(2, WIDTH).bfloat16().to(device)


def twins(device, *depths, **options):
    """Returns models to offload, and equal ones on the device."""
    models, residents = ([net(depth, seed, **options) for seed, depth in enumerate(depths)] for _ in range(2))
    return models, [model.to(device) for model in residents]


@torch.no_grad()
def chained(calls, values):
    for call in calls:
        values = call(values)
    return values


def two_denoisers(encoder, first, second, vae):
    return [encoder, encoder, *[first] * 10, *[second] * 10, vae.decode]


@cache
def mixture_config():
    sizes = {"hidden_size": 64, "intermediate_size": 256, "vocab_size": 32, "num_hidden_layers": 3}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    return transformers.MixtralConfig(num_local_experts=16, num_experts_per_tok=2, **sizes, **heads)


def mixture():
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(mixture_config(), torch_dtype=torch.bfloat16)
    return qrepack.quantize(model, "qint8").requires_grad_(False).eval()


class TakingTurns:
    @pytest.fixture
    def counted(self, traffic):
        """Gives the bytes that a block moves. What the device counts must agree with the handle."""

        @contextmanager
        def count(handle):
            moved, before = Counter(), handle.bytes_moved
            with nullcontext() if traffic is None else traffic() as found:
                yield moved
            moved["up"] = handle.bytes_moved - before
            if found is not None:
                moved["down"] = found["down"]
                assert found["up"] == pytest.approx(moved["up"], rel=0.02, abs=1024)  # Fingerprints cross too.

        return count

    @pytest.mark.parametrize("has_adapter", [False, True])
    @pytest.mark.parametrize("max_pinned", [0, "1GB"])
    def test_an_image_uploads_the_pipeline_once(self, device, counted, has_adapter, max_pinned):
        models, residents = twins(device, 4, 8, 8, 2, has_adapter=has_adapter)
        pipeline = pipeline_of(
            **dict(zip(("text_encoder", "transformer", "transformer_2", "vae"), models, strict=True))
        )
        inputs, budget = inputs_on(device), size_of(9)
        expected = chained(two_denoisers(*residents), inputs)
        with qrepack.offload(pipeline, device, max_memory=budget, max_pinned=max_pinned) as handle:
            assert handle.bytes_moved < BLOCK
            for context in (torch.inference_mode, torch.no_grad, torch.inference_mode):
                with counted(handle) as moved, context():
                    found = chained(two_denoisers(*models), inputs)
                assert_same_bits(found, expected)
                assert 22 * BLOCK <= moved["up"] <= 1.03 * size_of(22)
                assert moved["down"] == 0
                assert handle.bytes_held["device"] == size_of(2) + 1024 * has_adapter
            assert handle.peak_resident_bytes <= budget
        for model, resident in zip(models, residents, strict=True):
            assert_same_state(model.state_dict(), resident.state_dict())

    @pytest.mark.parametrize("steps", [1, 2, 6])
    def test_a_vae_decodes_alone(self, device, memory_in_use, steps):
        encoder, denoiser, vae = models = [net(4), net(8, has_adapter=True), net(2)]
        inputs, held = inputs_on(device), []
        start = memory_in_use and memory_in_use()
        handle = qrepack.offload(models, device, max_memory=size_of(9))
        vae.layers[1].register_forward_hook(lambda *_: held.append(handle.bytes_held["device"]))
        for _ in range(3):
            chained([encoder, vae.encode, *[denoiser] * steps, vae.decode], inputs)
        assert held == [size_of(2)] * 6
        if memory_in_use:  # An allocation takes 512 bytes at least.
            assert memory_in_use() - start == 2 * BLOCK + 4 * 512

    def test_blocks_stay_as_they_arrive(self, device):
        (first, second), seen = [net(8), net(8)], []
        handle = qrepack.offload([first, second], device, max_memory=size_of(9))
        for layer in second.layers:
            layer.register_forward_hook(lambda *_: seen.append(handle.bytes_held["device"] // BLOCK))
        chained([*[first] * 4, second, second], inputs_on(device))
        assert seen == [*range(1, 9), *[8] * 8]

    def test_everything_stays_if_it_fits(self, device, counted):
        models = [net(4), net(8), net(8), net(2)]
        handle = qrepack.offload(models, device, max_memory=size_of(22))
        with counted(handle) as moved:
            chained(two_denoisers(*models), inputs_on(device))
        assert (moved["up"], handle.bytes_held["device"]) == (0, size_of(22))

    @pytest.mark.parametrize("calls", [1, 2])
    @pytest.mark.parametrize("helper", ["controlnet", "unknown"])
    def test_models_that_alternate_share_the_device(self, device, counted, helper, calls):
        (small, large), residents = twins(device, 4, 8)
        pipeline, inputs = pipeline_of(transformer=large, **{helper: small}), inputs_on(device)
        handle, uploads = qrepack.offload(pipeline, device, max_memory=size_of(9) + 100), []
        expected = chained([residents[0], *residents[1:] * calls], inputs)
        for _ in range(10):
            with counted(handle) as moved:
                assert_same_bits(chained([small, *[large] * calls], inputs), expected)
            uploads.append(moved["up"] // BLOCK)
        # Seven blocks stay, beside two buffers. A single plan for both would upload the other five at each call.
        assert max(uploads[1:]) <= 5 + 3 * (calls - 1)
        assert uploads[0] <= 12 + 3 * (calls - 1)
        chained([large] * 5, inputs)
        assert handle.bytes_held["device"] == size_of(8)

    def test_a_preview_of_every_step_does_not_evict_the_denoiser(self, device, counted):
        denoiser, vae = net(8), net(2)
        handle = qrepack.offload([denoiser, vae], device, max_memory=size_of(9) + 100)
        chained([denoiser, vae.decode] * 3, inputs := inputs_on(device))
        with counted(handle) as moved:
            chained([denoiser, vae.decode] * 4, inputs)
        assert moved["up"] <= 4 * 3 * BLOCK

    def test_a_training_step_keeps_what_its_backward_pass_needs(self, device, counted):
        def train(encoder, denoiser, vae, handle=None):
            optimizer = torch.optim.SGD([p for p in denoiser.parameters() if p.requires_grad], lr=0.1)
            uploads = []
            for _ in range(4):
                with nullcontext(Counter()) if handle is None else counted(handle) as moved:
                    output = denoiser(chained([vae.encode, encoder], inputs))
                    vae.decode(output).float().square().mean().backward()
                    optimizer.step()
                    optimizer.zero_grad()
                uploads.append(moved["up"] // BLOCK)
            return uploads

        models, residents = ([net(4), net(8, has_adapter=True), net(4)] for _ in range(2))
        inputs = inputs_on(device)
        train(*(model.to(device) for model in residents))
        uploads = train(*models, qrepack.offload(models, device, max_memory=size_of(11)))
        assert_same_state(models[1].state_dict(), residents[1].state_dict())
        # The denoiser arrives once. The VAE runs three times in a step, and the encoder once.
        assert uploads[0] <= 8 + 3 * 4 + 4
        assert max(uploads[1:]) <= 3 * 4 + 4

    def test_an_encoder_outside_no_grad_is_released(self, device):
        encoder, denoiser = net(4).requires_grad_(True), net(8)
        handle = qrepack.offload([encoder, denoiser], device, max_memory=size_of(9))
        chained([denoiser], embeddings := encoder(inputs_on(device)))
        assert handle.bytes_held["device"] == size_of(8)
        embeddings.sum().backward()
        assert encoder.layers[0].bias.grad.cpu().any()

    @pytest.mark.parametrize("blocks", [3, 9, 30])
    def test_sleep_frees_the_device_and_the_next_call_wakes(self, device, counted, memory_in_use, blocks):
        models, residents = twins(device, 8, 4, has_adapter=True)
        expected = chained(residents, inputs := inputs_on(device)).cpu()
        start = memory_in_use and memory_in_use()
        handle = qrepack.offload(models, device, max_memory=size_of(blocks))
        for way_in in ("__call__", "decode", "__call__"):
            assert_same_bits(chained([getattr(model, way_in) for model in models], inputs), expected)
            with counted(handle) as moved:
                handle.sleep()
                handle.sleep()
            assert {tensor.device for m in models for tensor in (*m.parameters(), *m.buffers())} == {device}
            assert (moved["up"], moved["down"], handle.bytes_held["device"]) == (0, 0, 0)
            assert (memory_in_use and memory_in_use()) == start
        with counted(handle) as moved:
            handle.remove()
        assert (moved["up"], moved["down"]) == (0, 0)
        assert_same_state(models[0].state_dict(), residents[0].state_dict())
        assert {type(tensor) for tensor in models[0].layers[0].lora_A.parameters()} == {nn.Parameter}

    def test_sleep_copies_back_only_what_changed(self, device, counted):
        def build():
            torch.manual_seed(0)
            return nn.Sequential(net(2, has_adapter=True), nn.BatchNorm1d(WIDTH, affine=False).bfloat16())

        model, resident, inputs = build(), build().to(device), inputs_on(device)
        handle = qrepack.offload(model, device)
        for _ in range(2):
            for each in (model, resident):
                chained([each], inputs)  # Neither this nor the next write changes a version counter.
                each[0].layers[1].lora_B.default.weight.data[5] += 1
            with counted(handle) as moved:
                handle.sleep()
            assert moved["down"] <= 3 * WIDTH * 2 + 8 + 4 * 8  # The last are the positions of the four tensors.
            assert handle.bytes_held["device"] == 0
        assert_same_state(model.state_dict(), resident.state_dict())

    @pytest.mark.parametrize("sleeps_before", ["forward", "backward", "step", "zero_grad"])
    def test_training_goes_on_across_a_sleep(self, device, sleeps_before):
        def train(model, sleep):
            parameters = [p for p in model.parameters() if p.requires_grad]
            optimizer, seen = torch.optim.Adam(parameters, lr=0.01), []
            parameters[0].register_post_accumulate_grad_hook(lambda _: seen.append(None))
            for _ in range(2):
                sleep("forward")
                loss = model(inputs_on(device)).float().square().mean()
                for name, call in {"backward": loss.backward, "step": optimizer.step}.items():
                    sleep(name)
                    call()
                sleep("zero_grad")
                optimizer.zero_grad()
            assert len(seen) == 2
            return model.state_dict()

        def build():
            model = net(4, has_adapter=True)
            model.layers[3].bias.requires_grad_(True)  # No graph saves this one.
            return model

        handle = qrepack.offload(model := build(), device, max_memory=size_of(3))
        found = train(model, lambda name: name == sleeps_before and handle.sleep())
        assert_same_state(found, train(build().to(device), lambda _: None))

    @pytest.mark.filterwarnings("ignore:The model has adapters")
    def test_a_sleeping_model_takes_adapters_and_is_saved(self, device, tmp_path):
        (model,), (resident,) = twins(device, 4, has_adapter=True)
        handle, inputs = qrepack.offload(model, device, max_memory=size_of(3)), inputs_on(device)
        changes = [
            lambda each: each.layers[0].lora_A.default.weight.data.mul_(2),
            lambda each: each.layers[0].lora_A.float() and each.layers[0].lora_B.float(),
            lambda each: each.to(device),
            lambda each: each.layers[1].merge(),
            lambda each: each.load_state_dict({"layers.0.lora_B.default.weight": torch.ones(WIDTH, 1)}, strict=False),
            lambda each: copy.deepcopy(each.layers[0].lora_A),
            lambda each: qrepack.save(each, tmp_path, overwrite=True),
        ]
        for change in changes:
            handle.sleep()
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr("qrepack._tensor.cell._LEAST_SURVIVAL", 0)
                change(model)
                change(resident)
            handle.sleep()
            assert handle.bytes_held["device"] == 0
            assert_same_bits(chained([model], inputs), chained([resident], inputs))

    def test_a_tensor_with_an_alias_stays_and_sees_its_writes(self, device):
        model = net(2, has_adapter=True)
        handle, weight = qrepack.offload(model, device), model.layers[0].lora_A.default.weight
        alias = weight.data
        handle.sleep()
        assert handle.bytes_held["device"] == alias.nbytes
        alias.fill_(3)
        assert set(weight.flatten().tolist()) == {3}

    def test_a_gradient_reaches_a_parked_tensor_that_a_function_was_given(self, device):
        class Doubled(torch.autograd.Function):
            forward = staticmethod(lambda _, values: values * 2)
            backward = staticmethod(lambda _, gradient: gradient * 2)

        model = net(2, has_adapter=True)
        qrepack.offload(model, device).sleep()
        Doubled.apply(weight := model.layers[0].lora_A.default.weight).sum().backward()
        assert set(weight.grad.flatten().tolist()) == {2}

    def test_resize(self, device, counted, memory_in_use):
        (model,), (resident,) = twins(device, 8)
        expected = chained([resident], inputs := inputs_on(device)).cpu()
        start = memory_in_use and memory_in_use()
        handle = qrepack.offload(model, device, max_memory=size_of(8))
        for blocks, streamed in ((4, 6), (1, 8), (6, 4), (8, 0)):
            handle.resize(budget := blocks * BLOCK + 8 * SCALES)
            assert handle.bytes_held["device"] <= budget
            chained([model], inputs)
            with counted(handle) as moved:
                assert_same_bits(chained([model], inputs), expected)
            assert (moved["up"], handle.bytes_held["device"]) == (streamed * BLOCK, budget)
            if memory_in_use:
                assert memory_in_use() - start == blocks * BLOCK + 16 * 512
        for size, message in ((BLOCK, "at least"), ("much", "max_memory is")):
            with pytest.raises(QRepackError, match=message):
                handle.resize(size)
        assert handle.bytes_held["device"] == size_of(8)
        handle.sleep()
        handle.resize(None)
        assert handle.bytes_held["device"] == 0
        assert_same_bits(chained([model], inputs), expected)
        handle.remove()
        with pytest.raises(QRepackError, match="offload` again"):
            handle.sleep()

    def test_pipelines_share_a_component(self, device):
        (encoder, first, second), residents = twins(device, 4, 8, 8)
        pipelines = [pipeline_of(text_encoder=encoder, transformer=denoiser) for denoiser in (first, second)]
        together = re.escape("offload([pipe, other_pipe]")
        with qrepack.offload(pipelines[0], device), pytest.raises(QRepackError, match=together):
            qrepack.offload(pipelines[1], device)
        inputs = inputs_on(device)
        with qrepack.offload([*pipelines, encoder, first.layers], device, max_memory=size_of(9)) as handle:
            for denoiser, resident in zip((first, second), residents[1:], strict=True):
                found = chained([encoder, *[denoiser] * 4], inputs)
                assert_same_bits(found, chained([residents[0], *[resident] * 4], inputs))
            assert handle.bytes_moved // BLOCK == 2 * (4 + 8)
            lines = [" ".join(line.split()) for line in repr(handle).splitlines()]
        assert lines[0] == f"Offload to {device}: 135.2 kB of 152.1 kB in use, the models take turns"
        assert lines[1] == "model size resident pinned mapped pageable last step"
        assert re.fullmatch(r"0\.text_encoder 67\.6 kB 0 B .* 67\.6 kB", lines[2])
        assert re.fullmatch(r"1\.transformer 135\.2 kB 135\.2 kB .* 0 B", lines[4])
        assert len(lines) == 5
        for given in ([], [encoder, "vae"]):
            with pytest.raises((QRepackError, TypeError), match="a list of those"):
                qrepack.offload(given, device)

    def test_models_share_a_layer(self, device, counted):
        (first, second), residents = twins(device, 6, 6)
        second.layers[2], residents[1].layers[2] = first.layers[0], residents[0].layers[0]
        with qrepack.offload([first, second], device, max_memory=size_of(7)) as handle:
            inputs = inputs_on(device)
            with counted(handle) as moved:
                found = chained([first] * 4 + [second] * 4, inputs)
            assert_same_bits(found, chained(residents[:1] * 4 + residents[1:] * 4, inputs))
            assert moved["up"] // BLOCK == 11
            joined = [torch.cat([a.layers[1].bias, b.layers[1].bias]) for a, b in ((first, second), residents)]
            assert_same_bits(*joined)

    def test_a_write_lasts_through_an_eviction(self, device):
        models, residents = twins(device, 4, 4)
        qrepack.offload(models, device, max_memory=size_of(3))
        for number in (0, 1, 0, 0, 1):
            for each in (models, residents):
                each[number].layers[3].bias.data += 1
                torch._foreach_mul_([model.layers[3].bias for model in each], 0.5)
            assert_same_bits(*(chained([each[number]] * 4, inputs_on(device)) for each in (models, residents)))

    def test_another_thread_may_start_a_model_in_the_middle_of_a_step(self, device):
        (first, second), residents = twins(device, 6, 6, has_adapter=True)
        inputs, found = inputs_on(device), []
        qrepack.offload([first, second], device, max_memory=size_of(7))

        def interrupt(layer, *_):
            thread = threading.Thread(target=lambda: found.append(chained([second] * 4, inputs)))
            thread.start()
            thread.join()
            assert type(layer.lora_A.default.weight) is nn.Parameter

        first.layers[1].register_forward_pre_hook(interrupt)
        assert_same_bits(chained([first], inputs), chained(residents[:1], inputs))
        assert_same_bits(found[0], chained(residents[1:] * 4, inputs))

    def test_sleep_leaves_its_tensors_to_a_forward_in_another_thread(self, device):
        models, residents = twins(device, 6, 6, has_adapter=True)
        handle, inputs, seen = qrepack.offload(models, device, max_memory="1GB"), inputs_on(device), []

        def interrupt(*_):
            other_thread.submit(handle.sleep).result()
            seen.extend(type(model.layers[1].lora_A.default.weight) is nn.Parameter for model in models)

        models[0].layers[1].register_forward_pre_hook(interrupt)
        with ThreadPoolExecutor(1) as other_thread:
            assert_same_bits(chained(models, inputs), chained(residents, inputs))
            other_thread.submit(handle.sleep).result()
        assert seen == [True, False]
        assert handle.bytes_held["device"] == 0

    def test_a_thread_that_joins_a_turn_keeps_its_tensors(self, device):
        (first, second), residents = twins(device, 6, 6, has_adapter=True)
        inputs, seen = inputs_on(device), []
        qrepack.offload([first, second], device, max_memory=size_of(7))

        def interrupt(layer, *_):
            other_thread.submit(chained, [second] * 4, inputs).result()
            seen.append(type(layer.lora_A.default.weight))

        with ThreadPoolExecutor(1) as other_thread:
            other_thread.submit(chained, [first.decode], inputs).result()
            first.layers[1].register_forward_pre_hook(interrupt)
            assert_same_bits(chained([first.decode], inputs), chained(residents[:1], inputs))
        assert seen == [nn.Parameter]

    @pytest.mark.parametrize("has_graph", [False, True])
    def test_models_take_turns_under_autocast(self, device, has_graph):
        """Autocast's cache has a weak reference to each trainable float32 parameter that it has cast."""
        models, residents = twins(device, 4, 4, has_adapter=True)
        for model in (*models, *residents):
            model.layers[0].lora_A.float()
        handle, inputs = qrepack.offload(models, device, max_memory=size_of(5)), inputs_on(device)
        with torch.autocast(device.type, torch.bfloat16), torch.set_grad_enabled(has_graph):
            for number in (0, 0, 0, 0, 1, 1, 1, 1, 0):
                assert_same_bits(models[number](inputs).detach(), residents[number](inputs).detach())
            handle.sleep()
            assert_same_bits(models[0](inputs).detach(), residents[0](inputs).detach())
        handle.sleep()
        assert handle.bytes_held["device"] == 0

    @pytest.mark.parametrize("max_pinned", [0, "1GB"])
    def test_a_mixture_uploads_only_the_experts_that_run(self, device, counted, max_pinned):
        model, resident = mixture(), mixture().to(device)
        expert = 3 * 64 * 256 + (2 * 256 + 64) * 2
        handle = qrepack.offload(model, device, max_memory=6 * expert, max_pinned=max_pinned)
        for tokens in ([[1]], [[2]], [list(range(32))], [[3]]):
            ids = torch.tensor(tokens).to(device)
            with counted(handle) as moved:
                found = chained([model], ids).logits
            assert_same_bits(found, chained([resident], ids).logits)
            assert expert < moved["up"] <= 1.02 * 3 * min(16, 2 * len(tokens[0])) * expert

    @pytest.mark.parametrize("way_in", ["__call__", "decode"])
    @pytest.mark.parametrize("where", ["matmul", "between layers"])
    def test_running_out_in_a_step_names_a_size(self, device, monkeypatch, where, way_in):
        def run_out(*_):
            raise torch.OutOfMemoryError("Out of memory. Tried to allocate 49.50 KiB.")

        (model,), (resident,) = twins(device, 8)
        handle, inputs = qrepack.offload(model, device, max_memory=size_of(8)), inputs_on(device)
        with monkeypatch.context() as patch:
            if where == "between layers":
                patch.setattr(model.layers[3], "forward", run_out)
            else:
                patch.setattr("qrepack._tensor.linear.multiply", run_out)
            with pytest.raises(torch.OutOfMemoryError, match="Tried to allocate") as caught:
                getattr(model, way_in)(inputs)
        (size,) = map(int, re.findall(r"handle\.resize\((\w+)\)", str(caught.value)))
        assert size == size_of(5) + 3 * SCALES
        handle.resize(size)
        assert_same_bits(chained([model], inputs), chained([resident], inputs))

    @pytest.mark.parametrize("keeps_handle", [False, True])
    @pytest.mark.parametrize("state", ["running", "asleep"])
    def test_a_deleted_model_is_freed_at_once(self, device, keeps_handle, state):
        models = [net(4, has_adapter=True), net(4)]
        gc.collect()
        gc.disable()
        try:
            handle = qrepack.offload(models, device, max_memory=size_of(3))
            expected = chained(models[1:], inputs := inputs_on(device))
            chained(models[:1] * 4, inputs)
            if state == "asleep":
                handle.sleep()
            handle = handle if keeps_handle else None
            layer = models[0].layers[2]
            parts = [weakref.ref(part) for part in (models[0], layer, layer.bias.backing.block)]
            del models[0], layer
            assert [part() for part in parts] == [None] * 3
            assert handle is None or handle.bytes_held["device"] == 0
            assert_same_bits(chained(models, inputs), expected)
            scheduler = weakref.ref(models[0].layers[0].bias.backing.lender.scheduler)
            del models
            assert set(handle.bytes_held.values()) == {0} if keeps_handle else scheduler() is None
        finally:
            gc.enable()

    @pytest.mark.parametrize("place", ["the building of a model", "a staging thread"])
    def test_a_model_may_be_collected_anywhere(self, device, place):
        models, residents = twins(device, 6, 2)
        handle = qrepack.offload(models, device, max_memory=2 * BLOCK, max_pinned=0)
        chained(models, inputs := inputs_on(device))
        chained(models[:1] * 4, inputs)
        if place == "a staging thread":
            handle._residency.scheduler.staging._pool.submit(models.__delitem__, 1).result()
        else:
            with weightless(None) as allocated:
                del models[1]
            assert not allocated
        assert_same_bits(chained(models * 2, inputs), chained(residents[:1] * 2, inputs))
        assert len(repr(handle).splitlines()) == 3
        assert handle._residency.scheduler.staging is not None

    def test_the_parts_of_a_dropped_container_stay_offloaded(self, device):
        models, residents = twins(device, 4, 4)
        with qrepack.offload(nn.ModuleList(models), device, max_memory=size_of(6)) as handle:
            assert_same_bits(*(chained(each, inputs_on(device)) for each in (models, residents)))
            assert handle.bytes_held["device"] >= size_of(4)
        assert {tensor.device.type for model in models for tensor in model.state_dict().values()} == {"cpu"}
        assert_same_state(copy.deepcopy(models[1]).state_dict(), residents[1].state_dict())
