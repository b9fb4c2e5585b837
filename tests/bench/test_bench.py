import json
import subprocess
import sys
import time
from contextlib import redirect_stdout, suppress

import pytest
import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import save_file
from torch import nn

import qrepack
from qrepack._bench import demo, presets, steps
from qrepack._bench.floats import from_float_checkpoint
from qrepack._bench.measure import Result, Settings, measure
from qrepack._bench.report import Report
from qrepack._bench.subject import from_checkpoint
from qrepack._cli.main import main
from qrepack._files.sources import Source
from tests.support import architectures
from tests.support.checkpoints import assert_holds, write_folder
from tests.support.libraries import tiny_llama
from tests.support.models import checkpoint_of, mlp
from tests.support.processes import assert_succeeds


def test_help_does_not_import_torch():
    code = "import sys; from qrepack._cli.main import main; main([]); assert 'torch' not in sys.modules"
    assert "bench" in assert_succeeds("-c", code)


def test_a_users_checkpoint(tmp_path, capsys):
    checkpoint = checkpoint_of(nn.Sequential(*mlp(), nn.Conv2d(4, 6, 3), nn.Linear(256, 64, bias=False)).bfloat16())
    folder = write_folder(tmp_path / "model", checkpoint)
    qrepack.load(model := from_checkpoint(Source(folder).locate()).skeleton(), folder)
    assert_holds(model, checkpoint)
    outputs = ["--json", str(tmp_path / "r.json"), "--plot", str(tmp_path / "r.svg")]
    assert main(["bench", str(folder), "--repeats", "2", "--cache", "cold", *outputs]) == 0
    report, printed = json.loads((tmp_path / "r.json").read_text()), capsys.readouterr().out
    assert [len(result["seconds"]) for result in report["results"]] == [2] * 18
    assert sum(report["results"][2]["phases"].values()) == pytest.approx(1)
    assert all(text in printed for text in ("bit-identical", "size of 2 layers", "qrepack's load: ", "cold"))
    offload = report["results"][-1]
    assert all(
        0 < rest < whole for rest, whole in zip(offload["seconds_less_matmuls"], offload["seconds"], strict=True)
    )
    assert printed.count("less matmuls") == 1
    assert "<svg" in (tmp_path / "r.svg").read_text()
    assert sorted(path.name for path in folder.iterdir()) == ["model.safetensors", "quanto_qmap.json"]


@pytest.mark.parametrize(("name", "billions"), [("flux", 11.9), ("t5-xxl", 4.8), ("llama-8b", 8.0)])
def test_presets_have_their_models_sizes(name, billions):
    layers, others = presets.PRESETS[name](1)
    assert (
        round(sum(torch.Size(part.shape).numel() for part in (*layers.values(), *others.values())) / 1e9, 1) == billions
    )


@pytest.fixture
def small(tmp_path, monkeypatch):
    shapes = {f"blocks.{n}.proj": presets.Layer((64, 256), True) for n in range(3)}
    monkeypatch.setitem(presets.PRESETS, "flux", lambda scale: (shapes, {}))
    return lambda qtype="qint4": presets.generate("flux", 1, qtype, tmp_path, shard_bytes=10_000)


@pytest.mark.parametrize("qtype", ["qint2", "qint4", "qint8", "qfloat8"])
def test_generated_checkpoints_are_sound(small, qtype):
    assert main(["verify", str(small(qtype).entry)]) == 0


def test_offline_it_says_so_and_uses_a_generated_model(small, monkeypatch, capsys, tmp_path):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr(demo, "HUB_MODEL", "no-such/model")
    assert main(["bench", "--only", "load", "--repeats", "1"]) == 0
    assert "generated model in place of no-such/model: the hub is offline" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("qtype", "contenders"), [("qint4", ["floor", "qrepack"]), ("qint8", ["floor", "quanto", "qrepack"])]
)
def test_without_a_compiler_it_times_what_needs_none(small, monkeypatch, capsys, tmp_path, qtype, contenders):
    def fail(*arguments):
        raise RuntimeError("Error building extension 'quanto_cpp'")

    monkeypatch.setattr(torch.ops.quanto, "unpack", fail)
    options = ["--preset", "flux", "--qtype", qtype, "--only", "load", "--repeats", "1"]
    assert main(["bench", *options, "--json", str(tmp_path / "r.json")]) == 0
    results = json.loads((tmp_path / "r.json").read_text())["results"]
    assert [result["contender"] for result in results if not result["failure"]] == contenders
    assert ("install a C++ compiler" in capsys.readouterr().out) == ("quanto" not in contenders)


def test_a_steps_rows_are_printed_before_the_next_step_starts(small, monkeypatch, capsys):
    def interrupt_the_second(subject, step, *arguments):
        if step != "load":
            raise KeyboardInterrupt
        return measure(subject, step, *arguments)

    monkeypatch.setattr("qrepack._cli.bench.measure", interrupt_the_second)
    assert main(["bench", "--preset", "flux", "--repeats", "1"]) == 130
    assert capsys.readouterr().out.splitlines()[-1].split()[0] == "qrepack"


@pytest.mark.parametrize(
    ("floor", "ours", "marked"),
    [
        ([1, 1.1, 1.2], [2, 2.1, 2.2], []),
        ([1, 1.1, 1.2], [2, 2.1, 9], ["qrepack"]),
        ([1, 1.1, 9], [2, 2.1, 2.2], ["floor", "qrepack"]),
        ([1, 1, 1.1, 1.1, 1.1, 1.2, 9], [2], []),
    ],
)
def test_noisy_ratios_are_marked(small, tmp_path, floor, ours, marked):
    report, samples = (
        Report(small(), Settings(torch.device("cpu"), 3, 30, True, tmp_path)),
        {"floor": floor, "qrepack": ours},
    )
    rows = report.add(
        {name: Result("load", name, None, seconds, [], {}, {}, None, 1) for name, seconds in samples.items()}
    )
    assert [name for name, row in zip(samples, rows, strict=True) if row.endswith("x?")] == marked
    assert any("too much to trust" in line for line in report.footnotes()) == bool(marked)


def test_a_stopped_step_is_compared_by_its_own_time_limit(small, tmp_path):
    floor = Result("save", "floor", None, [0.1], [], {}, {}, None, 1)
    stopped = floor._replace(contender="quanto", failure="over 2 s", seconds=[])
    report = Report(small(), Settings(torch.device("cpu"), 1, 30, True, tmp_path))
    assert [*report.add({"floor": floor, "quanto": stopped})][1].split() == ["quanto", "over", "2", "s", ">20x"]


@pytest.mark.skipif(sys.platform != "linux", reason="it needs /dev/full")
@pytest.mark.parametrize("options", [[], ["--json"]])
@pytest.mark.parametrize("buffering", [1, -1])
def test_a_full_disk_under_the_output_is_one_line(small, capsys, options, buffering):
    with suppress(OSError), open("/dev/full", "w", buffering) as full, redirect_stdout(full):
        status = main(["inspect", str(small().entry), *options])
    assert status == 1
    assert capsys.readouterr().err == "qrepack: Cannot write the output: [Errno 28] No space left on device.\n"


@pytest.mark.skipif(sys.platform != "linux", reason="it needs /dev/full")
def test_python_adds_no_complaint_as_it_exits():
    with open("/dev/full", "w") as full:
        run = subprocess.run([sys.executable, "-E", "-m", "qrepack", "--version"], stdout=full, stderr=subprocess.PIPE)
    assert (run.returncode, run.stderr.count(b"\n")) == (1, 1)


@pytest.mark.parametrize("qtype", ["qint4", "qfloat8"])
def test_a_float_checkpoint(tmp_path, capsys, qtype):
    state = nn.Sequential(nn.Linear(256, 64), nn.LayerNorm(64), nn.Conv2d(4, 6, 3, bias=False)).bfloat16().state_dict()
    save_file(state, source := tmp_path / "model.safetensors")
    options = ["--weights", qtype, "--only", "quantize", "--only", "load", "--repeats", "1"]
    assert main(["bench", str(source), *options, "--json", str(tmp_path / "r.json")]) == 0
    report = json.loads((tmp_path / "r.json").read_text())
    sizes = {result["step"]: result["nbytes"] for result in report["results"]}
    assert sizes == {"quantize": sum(tensor.nbytes for tensor in state.values()), "load": report["bytes"]}
    assert sizes["load"] < sizes["quantize"] * {"qint4": 0.35, "qfloat8": 0.6}[qtype]
    assert "2 of 2 layers have qrepack's codes" in capsys.readouterr().out


def test_a_config_tells_embeddings_from_layers(tmp_path):
    (model := tiny_llama()).save_pretrained(tmp_path)
    linears = {name for name, module in model.named_modules() if isinstance(module, nn.Linear)}
    subject = from_float_checkpoint(Source(tmp_path).locate(), "qint8")
    assert subject.layers.keys() | {"lm_head"} == linears
    assert "model.embed_tokens.weight" in subject.tensors


@pytest.mark.parametrize("name", ["gpt2", "llama4_text"])
def test_conv1d_and_experts_are_timed_in_their_true_shapes(name, tmp_path):
    (dense := architectures.build(name)).save_pretrained(tmp_path / "float")
    qrepack.save(model := qrepack.quantize(dense, "qint4"), tmp_path / "quantized")
    layers = from_checkpoint(Source(tmp_path / "quantized").locate()).layers
    assert {name: layer.shape for name, layer in layers.items()} == {
        name: module.weight.shape for name, module in model.named_modules() if hasattr(module, "qweight")
    }
    for folder in ["quantized"] if name == "gpt2" else ["quantized", "float"]:
        assert not main(["bench", str(tmp_path / folder), "--only", "load", "--repeats", "1"])


def test_a_preset_is_generated_as_floats_on_request(small, capsys):
    assert main(["bench", "--preset", "flux", "--qtype", "qint8", "--only", "quantize", "--repeats", "1"]) == 0
    assert "3 of 3 layers have qrepack's codes" in capsys.readouterr().out


@pytest.mark.parametrize("options", ["--only quantize", "--weights qint8"])
def test_a_quantized_checkpoint_is_not_quantized_again(small, capsys, options):
    assert main(["bench", str(small().entry), *options.split()]) == 1
    assert "quantized already" in capsys.readouterr().err


def test_a_real_model(capsys, tmp_path):
    try:
        hf_hub_download("google/flan-t5-small", "config.json")
    except OSError:
        pytest.skip("the Hugging Face hub is out of reach")
    assert demo.prepare("google/flan-t5-small", "qint8", tmp_path).guessed_shapes == 0
    assert "bit-identical: 'Translate" in (output := capsys.readouterr().out)
    assert "Haus" in output


def endless(task):
    return lambda: time.sleep(600), {}


def broken(task):
    return lambda: 1 / 0, {}


def faulty(task):
    load, model = steps.load_qrepack(task)
    return lambda: (load(), model.blocks[1].proj.bias.data.add_(1)), model


def test_peers_that_fail_are_reported_and_a_wrong_result_is_an_error(small, tmp_path):
    settings = Settings(torch.device("cpu"), 2, 0.2, True, tmp_path)
    report, contenders = Report(small(), settings), steps.STEPS["load"] | {"quanto": endless, "other": broken}
    text = "\n".join([*report.add(measure(report.subject, "load", contenders, settings)), *report.footnotes()])
    assert "over 0.2 s" in text
    assert "other's load failed: ZeroDivisionError" in text
    with pytest.raises(qrepack.QRepackError, match=r"blocks\.1\.proj\.bias differs"):
        measure(small(), "load", {"floor": steps.load_floor, "qrepack": faulty}, settings._replace(repeats=1))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--plot", "chart.doc"], ".png"),
        (["--json", "absent/r.json"], "folder that exists"),
        (["--device", "gpu"], "'gpu'"),
        (["--preset", "flux", "--scale", "1e9"], "Lower --scale"),
        (["--preset", "t5-xxl", "--scale", "1e308"], "Lower --scale"),
    ],
)
def test_bad_options_fail_before_the_wait(capsys, arguments, message):
    assert main(["bench", *arguments]) == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    "arguments", ["--scale 1", "--preset flux --scale 0", "x --preset flux", "x --qtype qint8", "--weights qint8"]
)
def test_bad_usage(arguments):
    with pytest.raises(SystemExit, match="2"):
        main(["bench", *arguments.split()])
