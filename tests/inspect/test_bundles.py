import json

import torch

from qrepack._cli.main import main
from tests.support.checkpoints import write_weights

LAYER = "model.diffusion_model.blocks.0.proj"


def test_the_denoiser_of_a_bundle_is_judged_alone(tmp_path, capsys):
    codes = torch.randn(32, 64).to(torch.float8_e4m3fn)
    denoiser = {f"{LAYER}.weight": codes, f"{LAYER}.weight_scale": torch.tensor(0.1)}
    encoder = {"text_encoders.t5xxl.transformer.q.qweight": torch.zeros(8, 8, dtype=torch.int32)}
    file = write_weights(tmp_path / "bundle.safetensors", denoiser | encoder)
    assert main(["inspect", str(file), "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["format"], [layer["name"] for layer in report["layers"]]) == ("ComfyUI", [LAYER])


def test_each_model_of_a_bundle_is_shown_and_checked(tmp_path, capsys):
    codes = torch.randn(32, 64).to(torch.float8_e4m3fn)
    state = {
        "vae.conv.weight": torch.randn(90, 90, dtype=torch.float16),
        f"{LAYER}.weight": torch.randn(32, 64, dtype=torch.bfloat16),
        "text_encoders.t5xxl.transformer.q.weight": codes,
        "text_encoders.t5xxl.transformer.q.weight_scale": torch.tensor(0.1),
        "text_encoders.clip_l.transformer.q.qweight": torch.zeros(8, 8, dtype=torch.int32),
    }
    file = str(write_weights(tmp_path / "bundle.safetensors", state))
    assert main(["inspect", file, "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["bytes"] == sum(tensor.nbytes for tensor in state.values())
    assert [(prefix, model["format"], *model["dtypes"]) for prefix, model in report["models"].items()] == [
        ("model.diffusion_model.", "float", "bfloat16"),
        ("vae.", "float", "float16"),
        ("text_encoders.t5xxl.transformer.", "ComfyUI"),
        ("text_encoders.clip_l.transformer.", None, "int32"),
    ]
    assert main(["inspect", file]) == main(["verify", file]) == 0
    printed = capsys.readouterr().out
    assert all(word in printed for word in ("== vae.*", "0 faults in 1 quantized layer", "not checked", "GPTQ or AWQ"))

    state["vae.conv.weight"][0, 0] = torch.nan
    state["text_encoders.t5xxl.transformer.q.weight_scale"].fill_(torch.inf)
    write_weights(tmp_path / "bundle.safetensors", state)
    assert main(["verify", file, "--json"]) == 1
    faults = json.loads(capsys.readouterr().out)["faults"]
    assert [fault.partition(".")[0] for fault in faults] == ["vae", "text_encoders"]
