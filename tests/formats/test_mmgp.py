import base64
import importlib.util
import json
import multiprocessing
import shutil

import pytest
import torch
import transformers
from torch import nn

import qrepack
from qrepack._cli.main import main
from qrepack._files.places import Place
from qrepack._files.stored_tensors import StoredTensors
from tests.support.checkpoints import write_json, write_weights
from tests.support.mmgp_files import MODELS, QTYPES, float_model, output_of
from tests.support.models import checkpoint_of
from tests.support.processes import run_python
from tests.support.weights import assert_same_bits


@pytest.fixture(scope="module")
def run_beside_mmgp(tmp_path_factory):
    if importlib.util.find_spec("mmgp") is None or "fork" not in multiprocessing.get_all_start_methods():
        pytest.skip("this needs mmgp and fork")
    folder = tmp_path_factory.mktemp("mmgp")
    return folder, run_python(
        "-m", "tests.support.mmgp_files", str(folder), OMP_NUM_THREADS="1", QREPACK_MATMUL="quanto"
    )


@pytest.fixture(scope="module")
def folder(run_beside_mmgp):
    return run_beside_mmgp[0]


@pytest.fixture
def like_mmgp(quantos_matmul):
    """mmgp's bits need its matmul, and its number of threads, by which torch splits a sum on some CPUs."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.mark.parametrize("order", ["mmgp_first", "qrepack_first"])
def test_importing_mmgp_breaks_nothing(run_beside_mmgp, order):
    _, result = run_beside_mmgp
    assert f"{order}: 0" in result.stdout, result.stderr[-6000:]


@pytest.mark.parametrize("qtype", QTYPES)
@pytest.mark.parametrize("name", MODELS)
@pytest.mark.usefixtures("like_mmgp")
def test_a_file_gives_mmgps_output_and_saves_again(folder, name, qtype, tmp_path):
    path, cls = folder / f"{name}-{qtype}.safetensors", MODELS[name][0]
    assert main(["verify", str(path)]) == main(["inspect", str(path)]) == 0
    qrepack.save(model := qrepack.from_pretrained(cls, path), tmp_path)
    qrepack.load(built := float_model(name), path)
    for loaded in (model, built, qrepack.from_pretrained(cls, tmp_path), qrepack.from_pretrained(cls, path, mmap=True)):
        assert_same_bits(output_of(loaded), torch.load(f"{path}.output"))
        table = loaded.get_submodule("shared" if "t5" in name else "model.embed_tokens").weight
        assert table.qtype.name.startswith(qtype)
        if qtype != "qint4":  # For that, mmgp saves the tied weights as floats.
            assert (loaded.get_output_embeddings() or loaded.encoder.embed_tokens).weight is table


@pytest.mark.parametrize("name", ["t5", "gemma"])
@pytest.mark.usefixtures("like_mmgp")
def test_a_file_runs_from_the_disk(folder, name):
    path = folder / f"{name}-qint8.safetensors"
    model = qrepack.from_pretrained(MODELS[name][0], path, device_map={"": "disk"})
    assert_same_bits(output_of(model, "cpu"), torch.load(f"{path}.output"))


def test_a_tied_table_is_read_once(folder, monkeypatch):
    keys = []
    monkeypatch.setattr(StoredTensors, "allows_batches", False)
    monkeypatch.setattr(Place, "check", lambda place, values: keys.append(place.key))  # It follows each read.
    qrepack.load(float_model("t5"), folder / "t5-qint8.safetensors")
    tables = [key for key in keys if key.endswith(("shared.weight._data", "tokens.weight._data", "head.weight._data"))]
    assert tables == ["shared.weight._data"]


def test_the_files_own_config_wins_over_its_folders(folder, tmp_path):
    path = shutil.copy(folder / "llama-qint8.safetensors", tmp_path)
    shutil.copy(folder / "configs" / "t5.json", tmp_path / "config.json")
    assert type(qrepack.from_pretrained(transformers.AutoModelForCausalLM, path)) is transformers.LlamaForCausalLM


def pair():
    return nn.Sequential(nn.Embedding(64, 256), nn.Linear(256, 64, bias=False)).bfloat16()


def write_file(folder, state, **notes):
    header = {f"{name}_base64": base64.b64encode(json.dumps(note).encode()).decode() for name, note in notes.items()}
    return write_weights(folder / "model.safetensors", state, header)


@pytest.mark.parametrize("map_place", ["header", "file", "nowhere"])
@pytest.mark.parametrize(("qtype", "codes"), [("qint8", "0.weight._data"), ("qint4", "0.weight._data._data")])
def test_the_header_ties_what_the_model_does_not(tmp_path, qtype, codes, map_place):
    state, entries = checkpoint_of(nn.Sequential(pair()[1]), qtype)
    notes = {"quantization_map": entries} if map_place == "header" else {}
    if map_place == "file":
        write_json(tmp_path / "model_map.json", entries)
    path = write_file(tmp_path, state, tied_weights_map={codes: ["1.weight"]}, **notes)
    assert main(["verify", str(path)]) == 0
    qrepack.load(model := pair(), path)
    assert model[1].weight is model[0].weight
    assert_same_bits(model.state_dict()[codes], state[codes])


def test_a_tie_in_the_header_outweighs_the_models(tmp_path):
    def build():
        return nn.Sequential(nn.Linear(4, 4), *(nn.Embedding(4, 4) for _ in range(3)))

    state, entries = checkpoint_of(build(), "qint8")
    del state["3.weight"]
    model = build()
    model[3].weight = model[2].weight = model[1].weight
    qrepack.load(
        model, write_file(tmp_path, state, quantization_map=entries, tied_weights_map={"2.weight": ["3.weight"]})
    )
    assert model[3].weight is model[2].weight
    for index in (1, 2):
        assert_same_bits(model[index].weight, state[f"{index}.weight"])


@pytest.mark.parametrize(
    ("notes", "message"),
    [
        ({"tied_weights_map": {"gone.weight": ["1.weight"]}}, "gone.weight, which the file lacks"),
        ({"tied_weights_map": {"0.weight._data": "1.weight"}}, "not a list of keys"),
        ({"tied_weights_map": ["1.weight"]}, "tied_weights_map_base64"),
        ({"config": "llama"}, "config_base64"),
    ],
)
def test_verify_and_load_refuse_a_bad_header(tmp_path, capsys, notes, message):
    state, entries = checkpoint_of(nn.Sequential(pair()[1]), "qint8")
    path = write_file(tmp_path, state, quantization_map=entries, **notes)
    with pytest.raises(qrepack.CheckpointError, match=message):
        qrepack.load(pair(), path)
    assert main(["verify", str(path)]) == 1
    assert message in "".join(capsys.readouterr())


def test_verify_uses_the_config_in_the_header(tmp_path, capsys):
    state, entries = checkpoint_of(model := float_model("llama"), "qint8")
    del state["model.norm.weight"]
    path = write_file(tmp_path, state, quantization_map=entries, config=model.config.to_dict())
    assert main(["verify", str(path)]) == 1
    assert "model.norm.weight" in capsys.readouterr().out


DAMAGE = {
    "integers": lambda tensor: tensor.to(torch.int32),
    "stacked": lambda tensor: torch.stack([tensor, tensor]),
    "cut": lambda tensor: tensor[:-1] if tensor.ndim else None,
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize(
    "options", [{"weights": "qint4"}, {"freeze": False}, {"weights": "qint8", "activations": "qint8"}], ids=str
)
def test_without_a_config_verify_still_refuses_what_load_does(tmp_path, options, damage):
    def build():
        return nn.Sequential(nn.Linear(256, 16), *[nn.LayerNorm(16)] * ("activations" in options))

    state, entries = checkpoint_of(build(), **options)
    for key, tensor in state.items():
        damaged = {name: value for name, value in (state | {key: DAMAGE[damage](tensor)}).items() if value is not None}
        path = write_file(tmp_path, damaged, quantization_map=entries)
        with pytest.raises(qrepack.CheckpointError):
            qrepack.load(build(), path)
        assert main(["verify", str(path)]) == 1, key


def test_verify_refuses_groups_that_no_layer_has(tmp_path, capsys):
    state, entries = checkpoint_of(nn.Sequential(nn.Linear(512, 16)))
    state |= {key: state[key][:32] for key in ("0.weight._scale", "0.weight._shift")}
    state["0.weight._data._data"] = state["0.weight._data._data"].view(16, 256)
    assert main(["verify", str(write_file(tmp_path, state, quantization_map=entries))]) == 1
    assert "groups of 256" in capsys.readouterr().out
