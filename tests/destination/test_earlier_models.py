"""A save loses no float checkpoint, and leaves nothing of an earlier model in effect."""

import pytest
import torch
from torch.testing._internal.distributed.fake_pg import FakeStore
from transformers import AutoModelForCausalLM, AutoTokenizer

import qrepack
from tests.support.folders import RenamedPipeline, by_command, contents, latent_pipeline, rename_shards, with_lora
from tests.support.libraries import logits_of, relative_error, saved_to, seeded_llama
from tests.support.pipelines import tiny_tokenizer


def loaded(folder, **options):
    return qrepack.from_pretrained(AutoModelForCausalLM, folder, **options)


def assert_refused(folder, save):
    before = contents(folder)
    with pytest.raises(qrepack.CheckpointError, match="overwrite"):
        save()
    assert contents(folder) == before


@pytest.fixture
def quantized(tmp_path):
    qrepack.convert(saved_to(tmp_path / "float", seeded_llama()), tmp_path / "quantized", weights="qint8")
    return tmp_path / "quantized"


@pytest.mark.parametrize("pattern", ["model-{number}-of-{count}.safetensors", "model_{number}.safetensors"])
def test_float_shards_of_any_name_go_only_with_overwrite(tmp_path, pattern):
    rename_shards(saved_to(tmp_path, seeded_llama(), max_shard_size="30KB"), pattern)
    expected = logits_of(loaded(tmp_path, weights="qint8"))
    assert_refused(tmp_path, lambda: by_command(tmp_path, tmp_path))
    by_command(tmp_path, tmp_path, overwrite=True)
    assert [path.name for path in tmp_path.glob("*.safetensors*")] == ["model.safetensors"]
    assert torch.equal(logits_of(loaded(tmp_path)), expected)


def test_a_quantized_pipeline_spares_another_float_pipeline(tmp_path):
    other = latent_pipeline(1)
    pipeline = RenamedPipeline(other.vqvae, qrepack.quantize(other.unet, "qint8"), other.scheduler)
    assert_refused(saved_to(tmp_path, latent_pipeline()), lambda: qrepack.save(pipeline, tmp_path))


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize("is_pipeline_first", [False, True])
def test_a_model_and_a_pipeline_get_no_folder_together(tmp_path, is_pipeline_first, overwrite):
    pipeline = latent_pipeline()
    qrepack.quantize(pipeline.unet, "qint8")
    model = qrepack.quantize(seeded_llama(), "qint8")
    first, second = (pipeline, model) if is_pipeline_first else (model, pipeline)
    qrepack.save(first, tmp_path)
    before = contents(tmp_path)
    with pytest.raises(qrepack.CheckpointError, match=r"pipeline.*another folder"):
        qrepack.save(second, tmp_path, overwrite=overwrite)
    assert contents(tmp_path) == before


def test_a_pipeline_that_has_its_denoiser_at_the_top_too_is_saved_again(tmp_path):
    pipeline = latent_pipeline()
    saved_to(tmp_path, pipeline)
    saved_to(tmp_path, pipeline.unet)
    qrepack.quantize(pipeline.unet, "qint8")
    qrepack.save(pipeline, tmp_path, overwrite=True)
    assert qrepack.from_pretrained(type(pipeline), tmp_path).unet.conv_in.weight.qtype.name == "qint8"


def test_a_dequantized_model_spares_a_source_that_qrepack_saved(tmp_path):
    qrepack.save(seeded_llama(), tmp_path)
    model = loaded(tmp_path, weights="qint4")
    qrepack.widen(model, "float")
    assert_refused(tmp_path, lambda: model.save_pretrained(tmp_path))


@pytest.mark.parametrize("is_dequantized", [False, True])
def test_a_rank_above_0_leaves_what_rank_0_saved(tmp_path, quantized, is_dequantized):
    model = loaded(quantized)
    if is_dequantized:
        qrepack.widen(model, "float")
    before = contents(out := saved_to(tmp_path / "out", model))
    model.save_pretrained(out, is_main_process=False)
    torch.distributed.init_process_group("fake", rank=1, world_size=2, store=FakeStore())
    try:
        model.save_pretrained(out)
    finally:
        torch.distributed.destroy_process_group()
    assert contents(out) == before


@pytest.mark.parametrize("is_pickled", [False, True])
def test_a_conversion_to_floats_spares_the_config_of_another_model(tmp_path, quantized, is_pickled):
    other = seeded_llama(1, intermediate_size=32)
    folder = saved_to(tmp_path / "other", other, variant="fp16")
    if is_pickled:
        (folder / "model.fp16.safetensors").unlink()
        torch.save(other.state_dict(), folder / "pytorch_model.bin")
    assert_refused(folder, lambda: qrepack.convert(quantized, folder, to="float"))


@pytest.mark.parametrize("second_has_adapter", [False, True])
def test_an_earlier_adapter_does_not_outlive_its_checkpoint(tmp_path, second_has_adapter):
    for seed, has_adapter in enumerate([True, second_has_adapter]):
        source = saved_to(tmp_path / str(seed), seeded_llama(seed))
        model = seeded_llama(seed)
        if has_adapter:
            saved_to(source, model := with_lora(model, seed))
        by_command(source, tmp_path / "out")
        assert relative_error(logits_of(loaded(tmp_path / "out")), logits_of(model)) < 0.03


def test_a_merged_model_does_not_get_its_adapter_twice(tmp_path, quantized):
    out = saved_to(tmp_path / "out", model := with_lora(loaded(quantized)))
    qrepack.widen(model, "float")
    merged = model.merge_and_unload()
    assert_refused(out, lambda: qrepack.save(merged, out))
    qrepack.save(merged, out, overwrite=True)
    assert relative_error(logits_of(loaded(out)), logits_of(merged)) < 1e-6


def test_another_model_does_not_get_the_earlier_tokenizer(tmp_path):
    for seed, (words, template) in enumerate([(["a", "cat"], "{{ messages }}"), (["cat", "a"], None)]):
        tokenizer = tiny_tokenizer(words)
        tokenizer.chat_template = template
        source = saved_to(saved_to(tmp_path / str(seed), seeded_llama(seed)), tokenizer)
        by_command(source, tmp_path / "out")
        found = AutoTokenizer.from_pretrained(tmp_path / "out")
        assert (found.get_vocab(), found.chat_template) == (tokenizer.get_vocab(), template)


@pytest.mark.parametrize("destination", ["shared", "out"])
def test_a_model_does_not_get_the_tokenizer_of_its_sources_next_model(tmp_path, destination):
    first = saved_to(saved_to(tmp_path / "first", seeded_llama(0)), tiny_tokenizer(["a", "cat"]))
    second = saved_to(saved_to(tmp_path / "second", seeded_llama(1)), tiny_tokenizer(["cat", "a"]))
    by_command(first, tmp_path / "shared")
    model = loaded(tmp_path / "shared")
    by_command(second, tmp_path / "shared")
    with pytest.warns(qrepack.QRepackWarning, match="another model"):
        qrepack.save(model, out := tmp_path / destination)
    assert torch.equal(logits_of(loaded(out)), logits_of(model))
    assert not list(out.glob("tokenizer*"))


@pytest.mark.parametrize("change", ["saved back", "weights deleted"])
def test_a_source_that_changed_for_the_same_model_still_gives_its_tokenizer(tmp_path, change):
    by_command(saved_to(saved_to(tmp_path / "float", seeded_llama()), tiny_tokenizer()), source := tmp_path / "source")
    model = loaded(source)
    if change == "saved back":
        qrepack.save(model, source, max_shard_size="30KB")
    else:
        (source / "model.safetensors").unlink()
    qrepack.save(model, tmp_path / "out")
    assert AutoTokenizer.from_pretrained(tmp_path / "out")("a cat").input_ids == [2, 3]


def test_a_tokenizer_that_came_with_a_variant_goes_with_it(tmp_path):
    sources = [saved_to(tmp_path / str(seed), seeded_llama(seed)) for seed in (0, 1)]
    for source, words in zip(sources, [("a", "cat"), ("cat", "a")], strict=True):
        saved_to(source, tiny_tokenizer(words))
    for number, variant in [(0, None), (1, "small"), (0, "small")]:
        qrepack.widen(model := loaded(sources[number], weights="qint8"), "float")
        model.save_pretrained(tmp_path / "out", variant=variant, overwrite=True)
        found, expected = (AutoTokenizer.from_pretrained(folder) for folder in (tmp_path / "out", sources[number]))
        assert found.get_vocab() == expected.get_vocab()
