"""Slow and obvious versions of the layouts, written from the formulas in docs/layouts.md."""

import numpy as np
import torch

TINYGEMM_CPU_VARIANTS = {
    "avx512": (64, True),
    "avx2": (32, True),
    "default": (32, False),
    "neon": (16, False),
    "sve256": (32, False),
    "avx512_msvc": (64, False),
}


def _scatter(codes, byte, bit, size):
    storage = np.zeros(size, np.uint8)
    np.bitwise_or.at(storage, byte, (codes.numpy().astype(np.int64) << bit).astype(np.uint8))
    return torch.from_numpy(storage)


def pack_plain(codes, bits=4, group_size=None):
    rows = codes.reshape(-1, group_size or codes[0].numel())
    height = -(-len(rows) * bits // 8)
    size = height * rows.shape[1]
    flat = np.arange(rows.numel()).reshape(rows.shape)
    return _scatter(rows, flat % size, bits * (flat // size), size).view(height, -1)


def pack_tinygemm_cpu(codes, variant):
    block, pairs_halves = TINYGEMM_CPU_VARIANTS[variant]
    rows, columns = codes.shape
    n, k = np.indices(codes.shape)
    j = n % block
    width = np.minimum(block, rows - (n - j))
    halves = pairs_halves & (width == block)
    c, nibble = np.where(halves, j % (block // 2), j // 2), np.where(halves, j // (block // 2), j % 2)
    return _scatter(codes, ((n - j) * columns + k * width) // 2 + c, 4 * nibble, codes.numel() // 2).view(rows, -1)


def float_shift(scale, shift):
    return shift if shift.is_floating_point() else scale * shift


def tinygemm_pairs(scale, shift, rows):
    mid = 8 * scale - float_shift(scale, shift)
    return torch.stack([scale.view(rows, -1).t(), mid.view(rows, -1).t()], dim=-1)


def dequantize(codes, scale, shift):
    groups = codes.reshape(len(scale), -1)
    scale, shift = scale.view(-1, 1), shift.view(-1, 1)
    if shift.is_floating_point():
        return (scale * groups - shift).view(codes.shape)
    return (scale * (groups.to(torch.int8) - shift.to(torch.int8))).view(codes.shape)
