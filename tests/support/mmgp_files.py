"""Has the real mmgp write files, and uses qrepack beside it. Importing mmgp changes a process for good."""

import importlib
import multiprocessing
import sys
from pathlib import Path

import pytest
import torch
import transformers
from optimum import quanto

_DECODER = {
    "vocab_size": 128,
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "tie_word_embeddings": True,
}
_T5 = {"vocab_size": 128, "d_model": 256, "d_ff": 256, "num_layers": 1, "num_heads": 2}
MODELS = {
    "t5": (transformers.T5ForConditionalGeneration, _T5),
    "t5_encoder": (transformers.T5EncoderModel, _T5),
    "llama": (transformers.LlamaForCausalLM, _DECODER),
    "gemma": (transformers.Gemma3ForCausalLM, _DECODER),
}
QTYPES = ["qint8", "qfloat8", "qint4"]


def float_model(name):
    cls, sizes = MODELS[name]
    return cls._from_config(cls.config_class(architectures=[cls.__name__], **sizes), torch_dtype=torch.bfloat16).eval()


@torch.no_grad()
def output_of(model, device=None):
    ids = torch.tensor([[3, 127, 64, 3]], device=device or model.device)
    is_paired = isinstance(model, transformers.T5ForConditionalGeneration)
    return model(ids, **{"decoder_input_ids": ids} if is_paired else {})[0].cpu()


def write_files(folder):
    """Save each model as NAME-QTYPE.safetensors, beside the output that it has in mmgp."""
    from mmgp import offload

    torch.manual_seed(0)
    (folder / "configs").mkdir()
    offload.gc = type("NoCollection", (), {"collect": staticmethod(int)})  # Its collections take most of the time.
    for name in MODELS:
        for qtype in QTYPES:
            model, path = float_model(name), folder / f"{name}-{qtype}.safetensors"
            # quanto turns a row of zeros, as the padding's is, into float8 NaNs.
            torch.nn.init.normal_(model.get_input_embeddings().weight, std=0.02)
            model.config.to_json_file(config := folder / "configs" / f"{name}.json")
            offload.save_model(model, str(path), True, quanto.qtypes[qtype], 0, str(config))
            if qtype == "qint4":  # Such a file differs from its model: the tied weights are saved as floats.
                model = offload.fast_load_transformers_model(str(path), verboseLevel=0)
            if "t5" in name:  # In transformers 4 the stacks share one module, which mmgp replaces in one place only.
                model.set_input_embeddings(model.shared)
            torch.save(output_of(model), f"{path}.output")


def load(folder, name="gemma", **options):
    import qrepack

    model = qrepack.from_pretrained(MODELS[name][0], path := folder / f"{name}-qint8.safetensors", **options)
    assert torch.equal(output_of(model), torch.load(f"{path}.output"))
    return model


def use_qrepack(folder, model):
    import qrepack
    from qrepack._cli.main import main

    expected = output_of(model)
    assert [type(module) for module in load(folder).modules()] == [type(module) for module in model.modules()]
    assert type(model.lm_head) is quanto.QLinear
    load(folder, "t5", mmap=True)
    qrepack.save(model, saved := folder / "saved")
    assert main(["verify", str(saved)]) == 0
    qrepack.load(model, saved)
    assert torch.equal(output_of(model), expected)
    qrepack.widen(model, "float")
    assert type(model.model.embed_tokens) is type(float_model("gemma").model.embed_tokens)
    assert type(model.lm_head) is torch.nn.Linear
    assert type(qrepack.quantize(float_model("llama"), "qint8").model.embed_tokens) is torch.nn.Embedding
    # mmgp's own loader gives a tied head the bare codes, so the head is left out.
    expected, path = output_of(load(folder).model), str(folder / "gemma-qint8.safetensors")
    with qrepack.patch():
        theirs = sys.modules["mmgp.offload"].fast_load_transformers_model(path, verboseLevel=0).model
        assert torch.equal(output_of(theirs), expected)
    with pytest.raises(qrepack.QRepackError, match="would lose its scale"):
        qrepack.widen(theirs, "float")
    qrepack.save(theirs, saved)
    qrepack.load(theirs, saved)
    for model in (theirs, qrepack.from_pretrained(type(theirs), saved)):
        assert torch.equal(output_of(model), expected)


def mmgp_first(folder):
    write_files(folder)
    use_qrepack(folder, load(folder))


def qrepack_first(folder):
    import qrepack

    model = load(folder)
    with qrepack.patch():
        importlib.import_module("mmgp.offload")
    use_qrepack(folder, model)


if __name__ == "__main__":
    for step in (mmgp_first, qrepack_first):  # Forking saves importing everything twice.
        process = multiprocessing.get_context("fork").Process(target=step, args=(Path(sys.argv[1]),))
        process.start()
        process.join()
        print(f"{step.__name__}: {process.exitcode}")
