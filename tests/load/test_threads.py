from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
import torch
import transformers

import qrepack
from qrepack._runtime.weightless import weightless
from tests.support.checkpoints import assert_holds
from tests.support.libraries import tiny_llama
from tests.support.models import checkpoint_of, output_of


@pytest.mark.usefixtures("quantos_layouts")
def test_loads_and_saves_from_several_threads_at_once(tmp_path):
    tokens, cases = torch.arange(6)[None], []
    for number, qtype in enumerate(["qint4", "qint8", "qint4", "qint2"]):
        checkpoint = checkpoint_of(model := tiny_llama().float() if number else tiny_llama(), qtype)
        qrepack.save(qrepack.to_device(model, "cpu"), tmp_path / str(number), max_shard_size="100kB")
        cases.append((tmp_path / str(number), checkpoint, output_of(model, tokens).logits))

    def work(number):
        folder, checkpoint, logits = cases[number % 4]
        is_plain = number % 8 == 4
        with qrepack.disable_optimizations() if is_plain else nullcontext():
            model = qrepack.from_pretrained(transformers.LlamaForCausalLM, folder)
        qrepack.save(model, tmp_path / f"copy{number}")
        assert_holds(model, checkpoint)
        assert (qrepack.PackedWeight.from_quanto(model.lm_head.weight).layout == "plain") == (number % 8 != 0)
        assert is_plain or torch.equal(output_of(model, tokens).logits, logits)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(24)))
    assert torch.get_default_dtype() == torch.float32


def test_building_a_model_neither_draws_nor_rewinds_random_numbers():
    torch.manual_seed(0)
    expected = torch.rand(8)
    torch.manual_seed(0)
    with weightless(None):
        with ThreadPoolExecutor(1) as pool:
            first = pool.submit(torch.rand, 4).result()
        table = torch.nn.init.trunc_normal_(torch.nn.init.kaiming_uniform_(torch.randn(4, 4)))
        torch.nn.init.orthogonal_(torch.randn_like(table) + torch.randint_like(table, 5) + torch.randperm(4))
        torch.nn.Embedding(4, 4), torch.bernoulli(torch.zeros(4).uniform_()), torch.rand_like(input=table)
    assert torch.equal(torch.cat([first, torch.rand(4)]), expected)
