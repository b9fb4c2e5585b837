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


def _word_and_nibble(layout, shape, inner_k_tiles):
    rows, columns = shape
    n, k = np.indices(shape)
    lane, nibble = 4 * (n % 8) + k % 8 // 2, k % 32 // 8 + 4 * (k % 2)
    if layout == "tinygemm_cuda":
        span = 16 * inner_k_tiles
        return ((n // 8 * (columns // span) + k // span) * 32 + lane) * (span // 32) + k % span // 32, nibble
    if layout == "awq":
        return n // 4 * (columns // 2) + k // 64 * 32 + n % 4 * 8 + k % 64 // 32 * 4 + k % 8 // 2, nibble
    if layout == "marlin":
        word = k // 16 * 2 * rows + n // 64 * 128 + 4 * lane + n % 64 // 16
        return word, k % 16 // 8 + 2 * (n % 16 // 8) + 4 * (k % 2)
    return k // 16 * 4 * rows + n // 64 * 256 + 8 * lane + n % 64 // 8, 2 * (k % 16 // 8 + 2 * (k % 2))


def pack(codes, layout, variant=None, inner_k_tiles=2, group_size=None):
    """uint8 codes to a layout's storage."""
    if layout == "plain":
        return pack_plain(codes, 4, group_size)
    if layout == "tinygemm_cpu":
        return pack_tinygemm_cpu(codes, variant)
    n, k = codes.shape
    word, nibble = _word_and_nibble(layout, codes.shape, inner_k_tiles)
    storage = _scatter(codes, 4 * word + nibble // 2, 4 * (nibble % 2), n * k // (1 if layout == "marlin8" else 2))
    if layout == "tinygemm_cuda":
        return storage.view(torch.int32).view(n // 8, -1, 32, inner_k_tiles // 2)
    return storage.view(torch.int16).view(n // 4, k) if layout == "awq" else storage.view(torch.int32).view(k // 16, -1)


def unpack(storage, layout, shape, inner_k_tiles=2):
    """For the layouts of GPUs."""
    word, nibble = map(torch.from_numpy, _word_and_nibble(layout, shape, inner_k_tiles))
    return (storage.view(torch.int32).flatten()[word] >> 4 * nibble & (255 if layout == "marlin8" else 15)).byte()


def marlin_columns(rows, groups):
    n = torch.arange(rows)
    if groups > 1:
        return n - n % 64 + 8 * (n % 8) + n % 64 // 8
    return n - n % 32 + 8 * (n % 8 // 2) + 2 * (n % 32 // 8) + n % 2


def by_group(values, rows, layout):
    table = values.view(rows, -1).t().clone(memory_format=torch.contiguous_format)
    if layout.startswith("marlin"):
        table[:, marlin_columns(rows, len(table))] = table.clone()
    return table


def float_shift(scale, shift):
    return shift if shift.is_floating_point() else scale * shift


def tinygemm_pairs(scale, shift, rows):
    mid = 8 * scale - float_shift(scale, shift)
    return torch.stack([by_group(scale, rows, "tinygemm"), by_group(mid, rows, "tinygemm")], dim=-1)


def scales(scale, shift, rows, layout):
    """A layout's `scale` and `shift`."""
    if layout == "plain":
        return scale, shift
    if layout.startswith("tinygemm"):
        return tinygemm_pairs(scale, shift, rows), None
    return by_group(scale, rows, layout), by_group(-float_shift(scale, shift), rows, layout)


def dequantize(codes, scale, shift):
    groups = codes.reshape(len(scale), -1)
    scale, shift = scale.view(-1, 1), shift.view(-1, 1)
    if shift.is_floating_point():
        return (scale * groups - shift).view(codes.shape)
    return (scale * (groups.to(torch.int8) - shift.to(torch.int8))).view(codes.shape)
