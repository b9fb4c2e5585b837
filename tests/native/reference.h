// Slow and obvious layouts, written from the formulas in docs/layouts.md. They share no code with csrc/layouts.
#pragma once

#include <cmath>
#include <vector>

#include "floats.h"
#include "packing.h"

namespace reference {

using namespace qrepack;
using Bytes = std::vector<Byte>;

// The offset, in bits, of the code of row n and column k.
inline Index bit_of(const Packing& packing, Shape shape, Index n, Index k) {
  const Index N = shape.n, K = shape.k, lane = 4 * (n % 8) + k % 8 / 2, nibble = k % 32 / 8 + 4 * (k % 2);
  switch (packing.layout) {
    case Layout::kTinyGemmCpu: {
      const Index B = packing.block_rows, j = n % B, first = n - j, w = std::min(B, N - first);
      const bool halves = packing.pairs_halves && w == B;
      return 8 * ((first * K + k * w) / 2 + (halves ? j % (B / 2) : j / 2)) + 4 * (halves ? j / (B / 2) : j % 2);
    }
    case Layout::kTinyGemmCuda: {
      const Index T = packing.inner_k_tiles;
      return 32 * (((n / 8 * (K / (16 * T)) + k / (16 * T)) * 32 + lane) * (T / 2) + k % (16 * T) / 32) + 4 * nibble;
    }
    case Layout::kAwq:
      return 32 * (n / 4 * (K / 2) + k / 64 * 32 + n % 4 * 8 + k % 64 / 32 * 4 + k % 8 / 2) + 4 * nibble;
    case Layout::kMarlin:
      return 32 * (k / 16 * 2 * N + n / 64 * 128 + 4 * lane + n % 64 / 16) +
             4 * (k % 16 / 8 + 2 * (n % 16 / 8) + 4 * (k % 2));
    case Layout::kMarlin8:
      return 32 * (k / 16 * 4 * N + n / 64 * 256 + 8 * lane + n % 64 / 8) + 8 * (k % 16 / 8 + 2 * (k % 2));
    default: {
      const Index size = (N * packing.bits + 7) / 8 * K, flat = n * K + k;
      return 8 * (flat % size) + packing.bits * (flat / size);
    }
  }
}

inline bool holds(const Packing& packing, Shape shape) {
  switch (packing.layout) {
    case Layout::kPlain:
      return true;
    case Layout::kTinyGemmCpu:
      return shape.n % 16 == 0 && shape.k % 2 == 0;
    case Layout::kTinyGemmCuda:
      return shape.n % 8 == 0 && shape.k % (16 * packing.inner_k_tiles) == 0;
    case Layout::kAwq:
      return shape.n % 4 == 0 && shape.k % 64 == 0;
    default:
      return shape.n % 64 == 0 && shape.k % 16 == 0;
  }
}

inline Bytes pack(const Packing& packing, Shape shape, const Bytes& codes) {
  Bytes packed((shape.n * packing.bits + 7) / 8 * shape.k);
  if (packing.layout != Layout::kPlain) packed.resize(shape.n * shape.k * packing.bits / 8);
  const Byte flip = packing.layout == Layout::kMarlin8 && packing.type == CodeType::kInt8 ? 0x80 : 0;
  for (Index i = 0; i < shape.n * shape.k; ++i) {
    const Index bit = bit_of(packing, shape, i / shape.k, i % shape.k);
    packed[bit / 8] |= Byte((codes[i] ^ flip) << bit % 8);
  }
  return packed;
}

inline bool is_tinygemm(const Packing& packing) {
  return packing.layout == Layout::kTinyGemmCpu || packing.layout == Layout::kTinyGemmCuda;
}

// In elements. tinygemm's mid follows its scale.
inline Index scale_index(const Packing& packing, Index N, Index groups, Index n, Index g) {
  if (packing.layout == Layout::kPlain) return n * groups + g;
  if (is_tinygemm(packing)) return 2 * (g * N + n);
  if (packing.layout == Layout::kAwq) return g * N + n;
  if (groups > 1) return g * N + n - n % 64 + 8 * (n % 8) + n % 64 / 8;
  return n - n % 32 + 8 * (n % 8 / 2) + 2 * (n % 32 / 8) + n % 2;
}

template <class T>
float rn(float value) {
  return T::widen(T::narrow(value));
}

// A plain float shift to the layout's form of it, or back.
template <class T>
float recode_shift(const Packing& packing, float scale, float shift) {
  if (packing.layout == Layout::kPlain) return shift;
  return is_tinygemm(packing) ? rn<T>(rn<T>(8 * scale) - shift) : -shift;
}

inline float float8(CodeType type, Byte bits) {
  const int width = type == CodeType::kE5M2 ? 2 : 3, bias = width == 2 ? 15 : type == CodeType::kE4M3 ? 7 : 8;
  const int exponent = (bits & 0x7F) >> width, mantissa = bits % (1 << width);
  if (type == CodeType::kE4M3Fnuz ? bits == 0x80 : type == CodeType::kE4M3 && (bits & 0x7F) == 0x7F) return NAN;
  float magnitude =
      std::ldexp(float(exponent ? mantissa + (1 << width) : mantissa), std::max(exponent, 1) - bias - width);
  if (exponent == 31) magnitude = mantissa ? NAN : INFINITY;
  return bits & 0x80 ? -magnitude : magnitude;
}

}  // namespace reference
