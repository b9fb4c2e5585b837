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
