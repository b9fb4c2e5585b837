"""What a save keeps of the folder that it writes into, and what it brings along from the model's source."""

import json
import shutil

import peft
import pytest
import torch
import transformers
from optimum import quanto
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import qrepack
from qrepack._cli.main import main
from tests.support.checkpoints import write_json
from tests.support.folders import by_command, contents
from tests.support.libraries import logits_of, relative_error, saved_to, seeded_llama
from tests.support.pipelines import image_of, tiny_flux_pipeline, tiny_tokenizer


@pytest.fixture
def source(tmp_path):
    return saved_to(saved_to(tmp_path / "source", seeded_llama()), tiny_tokenizer())


def quantized_from(source, **options):
    return qrepack.from_pretrained(AutoModelForCausalLM, source, weights="qint8", **options)


WAYS = {
    "save": lambda source, folder, **options: qrepack.save(quantized_from(source), folder, **options),
    "save_pretrained": lambda source, folder, **options: quantized_from(source).save_pretrained(folder, **options),
    "command": by_command,
}
every_way = pytest.mark.parametrize("save", WAYS.values(), ids=WAYS)


def write_bin(folder):
    seeded_llama(1).config.save_pretrained(folder)
    torch.save(seeded_llama(1).state_dict(), folder / "pytorch_model.bin")


FLOATS = {
    "one file": lambda folder: saved_to(folder, seeded_llama(1)),
    "shards": lambda folder: saved_to(folder, seeded_llama(1), max_shard_size="30KB"),
    "a variant": lambda folder: saved_to(folder, seeded_llama(1), variant="fp16"),
    "a .bin": write_bin,
}


@every_way
@pytest.mark.parametrize("write_floats", FLOATS.values(), ids=FLOATS)
def test_a_float_checkpoint_goes_only_with_overwrite(tmp_path, source, save, write_floats):
    write_floats(folder := tmp_path / "other")
    before = contents(folder)
    with pytest.raises(qrepack.CheckpointError, match="overwrite"):
        save(source, folder)
    assert contents(folder) == before
    save(source, folder, overwrite=True)
    found = qrepack.from_pretrained(AutoModelForCausalLM, folder)
    assert torch.equal(logits_of(found), logits_of(quantized_from(source)))


@every_way
def test_a_models_own_source_is_kept_under_any_name(tmp_path, source, save):
    (link := tmp_path / "link").symlink_to(source)
    before = contents(source)
    with pytest.raises(qrepack.CheckpointError, match="overwrite"):
        save(source, link)
    assert contents(source) == before


def test_dequantized_weights_never_replace_their_source(tmp_path, source):
    before, loaded = contents(source), quantized_from(source)
    qrepack.widen(loaded, "float")
    in_memory = qrepack.quantize(AutoModelForCausalLM.from_pretrained(source), "qint8")
    for model, options in ((loaded, {}), (in_memory, {"state_dict": loaded.state_dict()})):
        with pytest.raises(qrepack.CheckpointError, match="overwrite"):
            model.save_pretrained(source, **options)
        assert contents(source) == before
        model.save_pretrained(tmp_path / "other", **options)
    loaded.save_pretrained(source, overwrite=True)
    assert contents(source) != before


def test_a_float_pipeline_goes_only_with_overwrite(tmp_path):
    cls = type(floats := tiny_flux_pipeline())
    before = contents(saved_to(tmp_path, floats))
    pipeline = qrepack.from_pretrained(cls, tmp_path, weights={"transformer": "qint8"})
    for save in (lambda: qrepack.save(pipeline, tmp_path), lambda: pipeline.save_pretrained(tmp_path)):
        with pytest.raises(qrepack.CheckpointError, match="overwrite"):
            save()
    assert contents(tmp_path) == before
    qrepack.save(pipeline, tmp_path, overwrite=True)
    assert torch.equal(image_of(qrepack.from_pretrained(cls, tmp_path)), image_of(pipeline))


@every_way
def test_the_unpatched_library_refuses_what_was_saved(tmp_path, source, save):
    save(source, tmp_path / "out")
    with pytest.raises(ValueError, match="qrepack"):
        AutoModelForCausalLM.from_pretrained(tmp_path / "out")


@every_way
def test_known_files_come_along_and_no_others(tmp_path, source, save):
    write_json(source / "modules.json", [{"path": ""}, {"path": "1_Pooling"}, {"path": "../outside"}])
    for name in ("1_Pooling/config.json", "../outside/config.json", "preprocessor_config.json"):
        (source / name).parent.mkdir(exist_ok=True)
        write_json(source / name, {"name": name})
    for name in ("chat_template.jinja", ".env", "optimizer.pt", "train.py", "notes.txt"):
        (source / name).write_text(name)
    save(source, out := tmp_path / "deep" / "out")
    theirs, ours = contents(source), contents(out)
    assert theirs.keys() - ours.keys() == {".env", "optimizer.pt", "train.py", "notes.txt"}
    assert all(ours[name] == theirs[name] for name in ("1_Pooling/config.json", "chat_template.jinja"))
    assert [path.name for path in out.parent.iterdir()] == ["out"]
    assert AutoTokenizer.from_pretrained(out)("a cat").input_ids == [2, 3]


def test_the_destinations_tokenizer_is_kept(tmp_path, source):
    (tokenizer := tiny_tokenizer()).add_tokens(["dog"])
    qrepack.save(quantized_from(source), out := saved_to(tmp_path / "out", tokenizer))
    assert AutoTokenizer.from_pretrained(out)("dog").input_ids == [4]


def test_a_model_that_transformers_loaded_brings_its_tokenizer(tmp_path, source):
    qrepack.save(qrepack.quantize(AutoModelForCausalLM.from_pretrained(source), "qint8"), tmp_path / "out")
    assert AutoTokenizer.from_pretrained(tmp_path / "out")("a cat").input_ids == [2, 3]


def test_a_source_that_is_gone_does_not_stop_a_save(tmp_path, source):
    model = quantized_from(source)
    shutil.rmtree(source)
    qrepack.save(model, tmp_path / "out")
    assert torch.equal(logits_of(qrepack.from_pretrained(AutoModelForCausalLM, tmp_path / "out")), logits_of(model))


def test_the_code_that_a_tokenizer_names_comes_along(tmp_path, source):
    config = json.loads((source / "tokenizer_config.json").read_text())
    write_json(source / "tokenizer_config.json", config | {"auto_map": {"AutoTokenizer": ["words.Words", None]}})
    for name, code in {"words.py": "from .helper import x\n", "helper.py": "x = 1\n", "train.py": ""}.items():
        (source / name).write_text(code)
    qrepack.save(quantized_from(source), tmp_path / "out")
    assert {path.name for path in tmp_path.glob("out/*.py")} == {"words.py", "helper.py"}


@pytest.mark.parametrize("key", ["lm_head.weight._data", "model.norm.weight", "lm_head.weight._scale"])
def test_verify_finds_one_changed_bit(tmp_path, source, capsys, key):
    qrepack.save(quantized_from(source), out := tmp_path / "out")
    assert main(["verify", str(out)]) == 0
    content = bytearray((out / "model.safetensors").read_bytes())
    start = 8 + int.from_bytes(content[:8], "little")
    content[start + json.loads(content[8:start])[key]["data_offsets"][0]] ^= 1
    (out / "model.safetensors").write_bytes(content)
    assert main(["verify", str(out)]) == 1
    assert f"checksums differ for {key}." in capsys.readouterr().out


def test_stock_quanto_does_not_find_the_map_of_a_quantized_embedding(tmp_path, source):
    entries = {name: {"weights": "qint8", "activations": "none"} for name in ("model.embed_tokens", "lm_head")}
    model = qrepack.from_pretrained(AutoModelForCausalLM, source, quantization_map=entries)
    qrepack.save(model, out := tmp_path / "out")
    with pytest.raises(ValueError, match="No quantization map"):
        quanto.QuantizedModelForCausalLM.from_pretrained(out)
    with qrepack.patch():
        assert torch.equal(logits_of(quanto.QuantizedModelForCausalLM.from_pretrained(out)), logits_of(model))


@pytest.mark.parametrize("is_from_quanto_config", [False, True])
@pytest.mark.parametrize("save", [qrepack.save, lambda model, folder: model.save_pretrained(folder)])
def test_a_merged_model_is_saved_as_floats(tmp_path, source, is_from_quanto_config, save):
    if is_from_quanto_config:
        qrepack.patch()
        base = AutoModelForCausalLM.from_pretrained(source, quantization_config=transformers.QuantoConfig("int4"))
    else:
        base = quantized_from(source, exclude="lm_head")
    model = peft.get_peft_model(base, peft.LoraConfig(target_modules="all-linear", init_lora_weights=False))
    qrepack.widen(model, "float")
    save(merged := model.merge_and_unload(), out := tmp_path / "out")
    qrepack.unpatch()
    assert load_file(out / "model.safetensors").keys() == seeded_llama().state_dict().keys()
    assert relative_error(logits_of(AutoModelForCausalLM.from_pretrained(out)), logits_of(merged)) < 1e-6


def test_a_pipeline_that_holds_quantos_wrapper_names_the_real_class(tmp_path):
    cls = type(transformer := (pipeline := tiny_flux_pipeline()).transformer)
    wrapper = type("Wrapper", (quanto.QuantizedDiffusersModel,), {"base_class": cls})
    pipeline.transformer = wrapper.quantize(transformer, weights="qint8")
    qrepack.save(pipeline, tmp_path)
    assert json.loads((tmp_path / "model_index.json").read_text())["transformer"] == ["diffusers", cls.__name__]


def test_push_to_hub_uploads_what_the_save_wrote(tmp_path, source, monkeypatch):
    uploaded = {}

    class Api:
        def __init__(self, token):
            uploaded["token"] = token

        def create_repo(self, name, **_):
            return type("Url", (), {"repo_id": f"someone/{name}"})

        def create_commit(self, name, operations, **_):
            uploaded[name] = {operation.path_in_repo for operation in operations}

    monkeypatch.setattr("huggingface_hub.HfApi", Api)
    (out := tmp_path / "out").mkdir()
    (out / "secret.txt").touch()
    quantized_from(source).save_pretrained(out, push_to_hub=True, token="t")
    assert uploaded == {"token": "t", "someone/out": contents(out).keys() - {"secret.txt"}}
