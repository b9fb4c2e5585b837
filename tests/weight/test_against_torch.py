"""torch's packer and matmul as the oracle. test_processes.py repeats this file under other CPU dispatches."""

import os
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from optimum import quanto

from tests.support.models import checkpoint_of, loaded, mlp, output_of
from tests.support.weights import assert_is_sample, assert_same_bits, sample


@pytest.mark.skipif(sys.platform == "win32", reason="torch for Windows has only the default variant")
def test_the_variant_follows_torchs_dispatch():
    variant = sample().weight.repack("tinygemm_cpu").variant
    assert variant in (os.environ.get("ATEN_CPU_CAPABILITY") or torch.backends.cpu.get_cpu_capability().lower(), "neon")


@given(blocks=st.integers(1, 26), half_k=st.integers(1, 200), seed=st.integers(0, 2**16))
def test_codes_equal_torchs_packer(isa, blocks, half_k, seed):
    source = sample((16 * blocks, 2 * half_k), None, seed=seed)
    packed = source.weight.repack("tinygemm_cpu")
    assert_same_bits(packed.data, torch._convert_weight_to_int4pack_for_cpu(source.codes.int(), 2))
    assert_is_sample(packed, source)


@given(blocks=st.integers(1, 13), groups=st.integers(1, 5), seed=st.integers(0, 2**16))
def test_weights_equal_quantos(isa, blocks, groups, seed):
    source = sample((16 * blocks, 128 * groups), seed=seed)
    theirs, ours = source.stock.optimize(), source.weight.repack("tinygemm_cpu").to_quanto()
    assert_same_bits(ours._data._data, theirs._data._data)
    assert_same_bits(ours._scale_shift, theirs._scale_shift)


@pytest.mark.usefixtures("quantos_matmul")
def test_a_loaded_model_computes_what_quantos_does():
    checkpoint = checkpoint_of(mlp())
    assert_same_bits(output_of(loaded(checkpoint)), output_of(loaded(checkpoint, requantize=quanto.requantize)))
