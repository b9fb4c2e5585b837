import pytest
import torch
from accelerate import init_empty_weights
from optimum import quanto
from torch import nn
from transformers import M2M100Config, M2M100Model

import qrepack
from tests.support.libraries import tiny_llama, tiny_pixart
from tests.support.models import checkpoint_of, loaded, mlp, on_meta, output_of
from tests.support.weights import assert_same_bits

TOKENS = torch.arange(12).view(2, 6)


def tied_head():
    model = nn.Sequential(nn.Embedding(32, 256), nn.Linear(256, 256), nn.Linear(256, 32, bias=False)).bfloat16()
    model[2].weight = model[0].weight
    return model


def twin_layers():
    model = nn.Sequential(nn.Linear(256, 256), nn.Linear(256, 256)).bfloat16()
    model[1].weight = model[0].weight
    return model


def without(checkpoint, prefix):
    return checkpoint._replace(state={k: v for k, v in checkpoint.state.items() if not k.startswith(prefix)})


@pytest.mark.parametrize("dropped", ["nothing", "0.weight", "2.weight"])
@pytest.mark.parametrize("options", [{"exclude": "2"}, {"freeze": False}], ids=["float head", "unfrozen head"])
@pytest.mark.usefixtures("quantos_matmul")
def test_float_ties(dropped, options):
    checkpoint = checkpoint_of(tied_head(), **options)
    model = loaded(without(checkpoint, dropped), tied_head)
    assert model[2].weight is model[0].weight
    expected = loaded(checkpoint, tied_head, requantize=quanto.requantize)
    assert_same_bits(output_of(model, TOKENS), output_of(expected, TOKENS))


@pytest.mark.parametrize("dropped", ["nothing", "0.weight", "1.weight"])
@pytest.mark.parametrize("qtype", ["qint4", "qfloat8"])
@pytest.mark.usefixtures("quantos_matmul")
def test_quantized_ties(dropped, qtype):
    checkpoint = checkpoint_of(twin_layers(), qtype)
    model = loaded(without(checkpoint, dropped), twin_layers)
    assert qrepack.to_device(model, "cpu")[0].weight is model[1].weight
    assert_same_bits(output_of(model), output_of(loaded(checkpoint, twin_layers, requantize=quanto.requantize)))


def test_a_quantized_head_leaves_the_embedding_its_floats():
    checkpoint = checkpoint_of(tied_head())
    model = loaded(checkpoint, tied_head)
    assert isinstance(model[2].weight, quanto.QTensor)
    assert_same_bits(model[0].weight, checkpoint.state["0.weight"])


def test_an_embedding_that_is_stored_only_as_the_quantized_head_warns():
    with pytest.warns(qrepack.QRepackWarning, match="only quantized"):
        model = loaded(without(checkpoint_of(tied_head()), "0.weight"), tied_head)
    assert model[0].weight is model[2].weight
    assert_same_bits(output_of(model[0], TOKENS), model[2].weight.dequantize()[TOKENS])


def test_tied_tensors_saved_with_different_values_keep_them():
    checkpoint = checkpoint_of(tied_head(), exclude="2")
    checkpoint.state["2.weight"] = checkpoint.state["2.weight"] + 1
    model = loaded(checkpoint, tied_head)
    assert_same_bits(model[0].weight, checkpoint.state["0.weight"])
    assert_same_bits(model[2].weight, checkpoint.state["2.weight"])


def test_a_module_with_two_names():
    def build():
        return nn.Sequential(*[nn.Linear(256, 256)] * 2).bfloat16()

    model = loaded(checkpoint_of(nn.Sequential(nn.Linear(256, 256)).bfloat16()), build)
    assert model[0] is model[1]
    assert model[1].frozen


@pytest.mark.parametrize("empty", [lambda: torch.device("meta"), init_empty_weights], ids=["meta", "accelerate"])
def test_a_language_model_gets_its_tie_and_its_rotary_buffers(empty):
    source = tiny_llama().eval()
    checkpoint = without(checkpoint_of(source, exclude="lm_head"), "lm_head")
    with empty():
        model = tiny_llama().eval()
    random_state = torch.get_rng_state()
    qrepack.requantize(model, *checkpoint)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert_same_bits(output_of(model, TOKENS).logits, output_of(qrepack.to_device(source, "cpu"), TOKENS).logits)


def test_a_wrapped_diffusers_model_gets_its_position_buffer():
    source = nn.Sequential(tiny_pixart())
    model = loaded(checkpoint_of(source, "qint8"), lambda: nn.Sequential(tiny_pixart()))
    assert_same_bits(model[0].pos_embed.pos_embed, source[0].pos_embed.pos_embed)


@pytest.mark.parametrize("strict", [True, False])
def test_a_buffer_that_nobody_can_rebuild_is_named(strict):
    checkpoint, model = checkpoint_of(mlp()), on_meta(mlp)
    model[1].register_buffer("table", torch.ones(3, device="meta"), persistent=False)
    with pytest.raises(qrepack.CheckpointError, match=r"^1\.table: .*init_empty_weights"):
        qrepack.requantize(model, *checkpoint, strict=strict)
    assert type(model[0]) is nn.Linear
    model[1].table = torch.arange(3.0)
    qrepack.requantize(model, *checkpoint, strict=strict)
    assert model[1].table.tolist() == [0, 1, 2]


def test_ties_through_memory_and_through_an_unsaved_name():
    def build():
        model = tied_head()
        model[2].weight = nn.Parameter(model[0].weight.data)
        model.register_buffer("saved", torch.randn(3))
        model.register_buffer("alias", model.saved, persistent=False)
        return model

    model = build()
    qrepack.requantize(model, *without(checkpoint_of(build(), exclude="2"), "2.weight"))
    assert model[2].weight is model[0].weight
    assert model.alias is model.saved


def test_rebuilt_buffers_follow_the_checkpoints_dtype_as_their_library_would():
    source = tiny_llama()
    checkpoint = checkpoint_of(source, exclude="lm_head")
    model = loaded(checkpoint, lambda: type(source)(source.config))
    assert_same_bits(model.model.rotary_emb.inv_freq, source.model.rotary_emb.inv_freq)

    config = M2M100Config(vocab_size=32, d_model=32, encoder_layers=1, decoder_layers=1, max_position_embeddings=8)
    source = M2M100Model(config).bfloat16()
    model = loaded(checkpoint_of(source), lambda: M2M100Model(config))
    assert_same_bits(model.encoder.embed_positions.weights, source.encoder.embed_positions.weights)
    assert torch.get_default_dtype() == torch.float32


def test_a_plain_attribute_on_meta_is_named():
    model = on_meta(mlp)
    model[1].gain = torch.ones(3, device="meta")
    with pytest.warns(qrepack.QRepackWarning, match=r"1\.gain is a tensor on the meta device"):
        qrepack.requantize(model, *checkpoint_of(mlp()))
