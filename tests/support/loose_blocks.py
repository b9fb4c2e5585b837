"""Offloading within a budget of host memory. A subclass provides the fixture `device`."""

import peft
import pytest
import torch

import qrepack
from qrepack._files.file_access import is_mapped

from .checkpoints import assert_holds, write_folder
from .models import checkpoint_of, layout_of, loaded, on_meta
from .offload_modes import DEPTH, Stack, run, size_of
from .weights import assert_same_bits, assert_same_state

KINDS = [("qint8", "bfloat16"), ("qint4", "bfloat16"), ("qint4", "float16"), ("qfloat8", "float16")]


def mapped(checkpoint, folder):
    # The CPU's own layout would take qint4 out of the file.
    qrepack.load(model := on_meta(Stack), write_folder(folder, checkpoint), mmap=True, layout="plain")
    return model.requires_grad_(False)


def codes_in(model):
    return [qrepack.PackedWeight.from_quanto(block[1].weight).data for block in model.blocks]


class LooseBlocks:
    @pytest.fixture(params=["qint4", "qint8"])
    def checkpoint(self, request):
        return checkpoint_of(Stack(), request.param)

    @pytest.mark.parametrize(("qtype", "dtype"), KINDS)
    @pytest.mark.parametrize("pinned_share", [0, 0.4])
    def test_a_mapped_model_runs_from_its_file(self, tmp_path, device, qtype, dtype, pinned_share):
        checkpoint = checkpoint_of(Stack().to(getattr(torch, dtype)), qtype)
        model, resident = mapped(checkpoint, tmp_path), loaded(checkpoint, Stack, device).requires_grad_(False)
        size = size_of(model)
        budget, max_pinned = size * 3 // 5, int(size * pinned_share)
        with qrepack.offload(model, device, max_memory=budget, max_pinned=max_pinned) as handle:
            assert layout_of(model.blocks[0][1].weight) == layout_of(resident.blocks[0][1].weight)
            for order in (range(DEPTH), range(DEPTH), [3, 3, 0, 7, 1, 0], range(DEPTH)):
                model.order = resident.order = order
                with torch.inference_mode(len(order) < DEPTH):
                    assert_same_bits(run(model, device), run(resident, device))
            assert_holds(model, checkpoint)
            held = handle.bytes_held
            slots = 0 if device.type == "cpu" else 3 * size // DEPTH
            assert max_pinned // 4 <= held["pinned"] + held["pageable"] <= max_pinned + slots
            assert size - max_pinned <= held["mapped"] <= size - max_pinned // 4
            assert held["device"] == handle.peak_resident_bytes <= budget
        assert set(handle.bytes_held.values()) == {0}
        assert all(map(is_mapped, codes_in(model)))
        assert_holds(model, checkpoint)

    def test_a_model_in_ram_is_not_copied(self, checkpoint, device):
        model, resident = (loaded(checkpoint, Stack, place).requires_grad_(False) for place in ("cpu", device))
        before = [codes.data_ptr() for codes in codes_in(model)]
        with qrepack.offload(model, device, max_memory=size_of(model) // 2, max_pinned=0) as handle:
            for _ in range(2):
                assert_same_bits(run(model, device), run(resident, device))
            assert handle.bytes_held["mapped"] == 0
        assert [codes.data_ptr() for codes in codes_in(model)] == before

    @pytest.mark.parametrize("max_pinned", [0, "1GB"])
    @pytest.mark.parametrize("is_mapped_file", [False, True])
    def test_writes_last_and_change_nothing_else(self, tmp_path, checkpoint, device, max_pinned, is_mapped_file):
        model = mapped(checkpoint, tmp_path) if is_mapped_file else loaded(checkpoint, Stack).requires_grad_(False)
        resident, earlier = loaded(checkpoint, Stack, device).requires_grad_(False), model.state_dict()
        change = torch.randn(256, 256).bfloat16().to(device)
        with qrepack.offload(model, device, max_memory=size_of(model) * 3 // 5, max_pinned=max_pinned):
            # Each block is written to while it waits in a slot, in a buffer, or in neither.
            for number in (2, 7, 0, 5):
                run(model, device)
                for block in (each.blocks[number] for each in (model, resident)):
                    block[1].weight.data += change
                    block[0].bias[:3] = number
                    block[2].bias.data = block[2].bias * 2
                assert_same_bits(run(model, device), run(resident, device))
            qrepack.save(model, tmp_path / "saved")
        assert_same_state(earlier, checkpoint.state)
        assert_same_state(model.state_dict(), resident.state_dict())
        qrepack.load(again := on_meta(Stack), tmp_path / "saved")
        assert_same_state(again.state_dict(), resident.state_dict())

    def test_adapters_train_on_a_mapped_model(self, tmp_path, checkpoint, device):
        def trained(model, place):
            torch.manual_seed(0)
            config = peft.LoraConfig(r=2, target_modules=["1"], exclude_modules=["blocks.1"], init_lora_weights=False)
            place(model := peft.inject_adapter_in_model(config, model))
            optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.01)
            for model.recomputes in (False, True, True):
                model(torch.ones(1, 256).bfloat16().to(device)).float().square().mean().backward()
                optimizer.step()
                optimizer.zero_grad()
            return model.state_dict()

        model = mapped(checkpoint, tmp_path)
        options = {"max_memory": size_of(model) // 2, "max_pinned": size_of(model) // 4}
        found = trained(model, lambda model: qrepack.offload(model, device, **options))
        assert_same_state(found, trained(loaded(checkpoint, Stack), lambda model: model.to(device)))

    def test_the_smallest_budget_has_room_for_a_repack(self, tmp_path, checkpoint, device):
        model = mapped(checkpoint, tmp_path)
        with pytest.raises(qrepack.QRepackError, match="at least") as refusal:
            qrepack.offload(model, device, max_memory=1, max_pinned=0)
        needed = int(str(refusal.value).split("at least ")[1].split()[0].replace(",", ""))
        is_repacked = device.type != "cpu" and checkpoint.map["blocks.0.1"]["weights"] == "qint4"
        assert (needed > 1.4 * size_of(model) / DEPTH) == is_repacked
        with qrepack.offload(model, device, max_memory=needed, max_pinned=0) as handle:
            for _ in range(2):
                assert_same_bits(run(model, device), run(loaded(checkpoint, Stack, device), device))
        assert handle.peak_resident_bytes == needed

    @pytest.mark.parametrize("max_pinned", [-1, "half", True])
    def test_a_bad_budget(self, device, max_pinned):
        with pytest.raises(qrepack.QRepackError, match="max_pinned is"):
            qrepack.offload(Stack(), device, max_pinned=max_pinned)
