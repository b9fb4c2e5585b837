"""A quantized model of sentence-transformers is saved whole, and gives the same embeddings after a load."""

import pytest
import sentence_transformers
import torch
import transformers

import qrepack
from tests.support.adapters import config_for, nudge
from tests.support.libraries import IS_VERSION_5, relative_error
from tests.support.pipelines import tiny_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


@pytest.fixture
def model(tmp_path):
    from sentence_transformers.models import Dense, Normalize

    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
    bert = transformers.BertModel(transformers.BertConfig(vocab_size=8, num_hidden_layers=1, **sizes))
    for part in (bert, tiny_tokenizer()):
        part.save_pretrained(tmp_path / "float")
    model = sentence_transformers.SentenceTransformer(str(tmp_path / "float"), device="cpu")
    return qrepack.quantize(model.append(Dense(64, 32)).append(Normalize()), "qint4")


def embedding_of(model):
    return model.encode(["a cat"], convert_to_tensor=True)


def assert_comes_back(model, folder):
    with qrepack.patch():
        again = sentence_transformers.SentenceTransformer(str(folder), device="cpu")
    assert relative_error(embedding_of(again), embedding_of(model)) < 1e-5


@pytest.mark.parametrize("save", [qrepack.save, lambda model, folder: model.save(folder, create_model_card=False)])
@pytest.mark.parametrize("method", [None, "LORA"])
def test_a_quantized_model_comes_back(tmp_path, model, save, method):
    if method and save is not qrepack.save and not IS_VERSION_5:
        pytest.skip("with transformers 4, the library finds no processor in the folder of an adapter alone")
    if method:
        model.add_adapter(config_for(method, target_modules=["value"]))
        nudge(model[0])
    save(model, str(tmp_path / "out"))
    assert_comes_back(model, tmp_path / "out")


def test_a_second_save_replaces_the_other_modules_too(tmp_path, model):
    qrepack.save(model, tmp_path / "out")
    with torch.no_grad():
        model[2].linear.bias.add_(1)
    qrepack.save(model, tmp_path / "out")
    assert_comes_back(model, tmp_path / "out")


def test_a_module_with_unknown_files_is_refused(tmp_path, model):
    model[3].save = lambda folder, **_: torch.save({}, f"{folder}/table.pt")
    with pytest.raises(qrepack.CheckpointError, match=r"table\.pt"):
        qrepack.save(model, tmp_path / "out")
