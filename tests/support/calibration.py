"""Small models whose inputs have outliers, as trained ones have, so that calibration has something to find."""

import torch
import transformers
from torch import nn

import qrepack
from qrepack._save.state import state_of


def texts(count=4, seed=0, length=48):
    return list(torch.randint(3, 90, (count, 1, length), generator=torch.Generator().manual_seed(seed)))


def with_outliers(model):
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if parameter.ndim == 1 and name.endswith("weight"):
                parameter.mul_(torch.randn_like(parameter).mul(0.7).exp())
    return model.eval()


def llama(seed=0, dtype=torch.float32, **config):
    torch.manual_seed(seed)
    sizes = {"vocab_size": 96, "hidden_size": 128, "intermediate_size": 192, "num_attention_heads": 2}
    settings = sizes | {"num_hidden_layers": 2, "tie_word_embeddings": True, "initializer_range": 0.04} | config
    model = transformers.AutoModelForCausalLM.from_config(transformers.LlamaConfig(**settings), torch_dtype=dtype)
    return with_outliers(model)


def mixture():
    torch.manual_seed(0)
    sizes = {"vocab_size": 96, "hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
    config = transformers.MixtralConfig(
        **sizes, num_key_value_heads=2, num_hidden_layers=1, num_local_experts=4, initializer_range=0.15
    )
    return with_outliers(transformers.MixtralForCausalLM(config))


def biased(seed=0):
    """Its inputs have a large mean."""
    torch.manual_seed(seed)
    convolutions = nn.Conv2d(4, 32, 3, padding=1), nn.Sigmoid(), nn.Conv2d(32, 16, 3, 2, 1, groups=2), nn.Sigmoid()
    return nn.Sequential(*convolutions, nn.Flatten(), nn.Linear(64, 256), nn.Sigmoid(), nn.Linear(256, 24)).eval()


def images(count=4, seed=0):
    return list(torch.randn(count, 8, 4, 4, 4, generator=torch.Generator().manual_seed(seed)))


def divergence(reference, model, samples):
    return qrepack.compare(reference, model, samples, rank_layers=False).divergence


def stored_bytes(model):
    return sum(entry.nbytes for entry in set(state_of(model).entries.values()))


def assert_same_state(first, second):
    ours, theirs = first.state_dict(), second.state_dict()
    assert ours.keys() == theirs.keys()
    assert [key for key in ours if not torch.equal(ours[key], theirs[key])] == []
