"""Which models have the device, with the CPU as that device. tests/gpu/test_offload.py has the same on a GPU."""

import diffusers
import peft
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

import qrepack
from qrepack._runtime.devices import CPU
from tests.support.pipelines import tiny_tokenizer
from tests.support.taking_turns import TakingTurns, chained, inputs_on, size_of, twins
from tests.support.weights import assert_same_bits, assert_same_state


class TestOnTheCpu(TakingTurns):
    @pytest.fixture
    def device(self):
        return CPU

    @pytest.fixture
    def traffic(self):
        return None

    @pytest.fixture
    def memory_in_use(self):
        return None


def wan_pipeline():
    torch.manual_seed(0)
    sizes = {"num_attention_heads": 2, "attention_head_dim": 12, "text_dim": 32, "freq_dim": 32, "ffn_dim": 256}
    denoisers = [diffusers.WanTransformer3DModel(num_layers=3, rope_max_seq_len=8, **sizes) for _ in range(2)]
    t5 = transformers.UMT5Config(vocab_size=8, d_model=32, d_kv=8, d_ff=64, num_layers=2, num_heads=2)
    encoder = transformers.UMT5EncoderModel(t5)
    vae = diffusers.AutoencoderKLWan(base_dim=2, dim_mult=[1, 1, 1, 1], num_res_blocks=1)
    pipeline = diffusers.WanPipeline(
        tokenizer=tiny_tokenizer(),
        text_encoder=qrepack.quantize(encoder, "qint8").eval(),
        transformer=qrepack.quantize(denoisers[0], "qint8").eval(),
        transformer_2=qrepack.quantize(denoisers[1], "qint8").eval(),
        vae=vae.eval(),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
        boundary_ratio=0.5,
    )
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def video_of(pipeline):
    options = {"height": 16, "width": 16, "num_frames": 5, "max_sequence_length": 8, "output_type": "pt"}
    return pipeline("a cat", num_inference_steps=4, generator=torch.Generator().manual_seed(0), **options).frames


def test_wan_with_adapters_that_come_and_go():
    pipeline, resident = wan_pipeline(), wan_pipeline()
    with qrepack.offload(pipeline, "cpu") as handle:
        size = handle.bytes_moved
        handle.resize(int(0.7 * size))
        for change in ("none", "add", "scale", "delete"):
            for denoiser in (pipeline.transformer, resident.transformer):
                torch.manual_seed(0)
                if change == "add":
                    denoiser.add_adapter(peft.LoraConfig(r=2, target_modules=["to_q"], init_lora_weights=False))
                elif change == "scale":
                    denoiser.set_adapters("default", 0.5)
                elif change == "delete":
                    denoiser.delete_adapters("default")
            before = handle.bytes_moved
            assert_same_bits(video_of(pipeline), video_of(resident))
            assert 0.7 * size < handle.bytes_moved - before <= 1.03 * size
            rows = [line.split() for line in repr(handle).splitlines()[2:]]
            assert [row[0] for row in rows if row[3:5] != ["0", "B"]] == ["vae"]


def test_compiled_models_take_turns():
    models, residents = twins(CPU, 3, 3, has_adapter=True)
    handle, inputs = qrepack.offload(models, "cpu", max_memory=size_of(4)), inputs_on(CPU)
    denoiser, decode = torch.compile(models[0], backend="eager"), torch.compile(models[1].decode, backend="eager")
    for _ in range(2):
        assert_same_bits(chained([denoiser, decode], inputs), chained(residents, inputs))
        handle.sleep()
        assert handle.bytes_held["device"] == 0


ACTIONS = st.sampled_from(["forward", "forward", "decode", "train", "write", "sleep", "resize"])


@settings(max_examples=25)
@given(st.lists(st.tuples(ACTIONS, st.integers(0, 2), st.integers(2, 10)), max_size=12))
def test_any_sequence_keeps_the_bits_and_the_budget(actions):
    (models, residents), inputs, budget = twins(CPU, 2, 3, 4, has_adapter=True), inputs_on(CPU), size_of(4)
    with qrepack.offload(models, "cpu", max_memory=budget, max_pinned=size_of(4)) as handle:
        for action, number, blocks in actions:
            pair = models[number], residents[number]
            if action == "sleep":
                handle.sleep()
                assert handle.bytes_held["device"] == 0
            elif action == "resize":
                handle.resize(budget := size_of(blocks))
            elif action == "write":
                for model in pair:
                    model.layers[1].bias.data += 1
                    model.layers[0].lora_B.default.weight.data *= -1
            elif action == "train":
                for model in pair:
                    model(inputs).float().mean().backward()
                assert_same_bits(*(model.layers[0].lora_A.default.weight.grad for model in pair))
            else:
                assert_same_bits(*(chained([model.decode if action == "decode" else model], inputs) for model in pair))
            assert handle.bytes_held["device"] <= budget + 3 * 1024  # A use brings back an idle model's adapter.
    for model, resident in zip(models, residents, strict=True):
        assert_same_state(model.state_dict(), resident.state_dict())
