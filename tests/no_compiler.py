"""A pytest plugin for machines without a compiler: quanto, the oracle of the tests, unpacks with torch's operators."""

from types import SimpleNamespace

import torch
from optimum.quanto.library.extensions.cpp import ext

ext._lib = SimpleNamespace(unpack=lambda data, bits: torch.cat([(data >> at) % 2**bits for at in range(0, 8, bits)]))
