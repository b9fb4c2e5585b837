"""Tells whether tensors on a device still have the values that the host has, without moving them.

A tensor's version counter cannot tell: a write through `.data` and a batch norm's update both leave it alone. So each
side sums the tensor's words, each times another odd number, in 64 bits. A change of one word always changes that sum.
Several changes cancel with a chance of 2^-33 at worst, which is when they flip only the words' highest bits.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from .blocks import bytes_of

_CHUNK_WORDS = 1 << 18
_MIXERS = (0x5851F42D4C957F2D, 0x2545F4914F6CDD1D)


def fingerprints_of(tensors: Sequence[Tensor]) -> Tensor:
    """Return a number for each tensor, on their device. They are not empty and have no gaps."""
    words = [_words_of(tensor) for tensor in tensors]
    factors = _factors(min(max(map(len, words)), _CHUNK_WORDS), tensors[0].device)
    return torch.stack([_sum_of(each, factors) for each in words])


def _words_of(tensor: Tensor) -> Tensor:
    memory = bytes_of(tensor)
    return memory if len(memory) % 4 else memory.view(torch.int32)


def _factors(count: int, device: torch.device) -> Tensor:
    """Return odd numbers that look random, and are the same on every device. No generator is drawn from."""
    factors = torch.arange(1, count + 1, device=device)
    for mixer in _MIXERS:
        factors *= mixer
        factors ^= factors >> 29
    return factors | 1


def _sum_of(words: Tensor, factors: Tensor) -> Tensor:
    first, *others = words.split(_CHUNK_WORDS)
    total: Tensor = (first * factors[: len(first)]).sum()
    for chunk in others:  # The product makes the order of the chunks count.
        total = total * _MIXERS[0] + (chunk * factors[: len(chunk)]).sum()
    return total
