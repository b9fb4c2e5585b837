// Slow and obvious quantizing of one group, written from the formulas in docs/layouts.md.
#pragma once

#include <algorithm>

#include "reference.h"

namespace reference {

struct Group {
  float scale, shift;
  Bytes codes;
};

inline float top_code(const Packing& packing) {
  if (packing.bits < 8) return float((1 << packing.bits) - 1);
  if (packing.type == CodeType::kInt8) return 127;
  return float8(packing.type, packing.type == CodeType::kE4M3 ? 0x7E : packing.type == CodeType::kE5M2 ? 0x7B : 0x7F);
}

inline Byte nearest_code(const Packing& packing, float top, float quotient) {
  if (std::isnan(quotient)) return 0;
  if (packing.bits < 8) return Byte(std::nearbyint(std::clamp(quotient, 0.0f, top)));
  if (packing.type == CodeType::kInt8) return Byte(int(std::nearbyint(std::clamp(quotient, -128.0f, top))));
  const float magnitude = std::min(std::abs(quotient), top);
  int code = 0;  // Becomes the last one that is not above the magnitude.
  for (int bit = 64; bit > 0; bit /= 2) code += float8(packing.type, Byte(code + bit)) <= magnitude ? bit : 0;
  if (magnitude < top) {
    const float middle = (float8(packing.type, Byte(code)) + float8(packing.type, Byte(code + 1))) / 2;
    code += magnitude > middle || (magnitude == middle && code % 2 == 1);
  }
  return Byte(std::signbit(quotient) && (code > 0 || packing.type != CodeType::kE4M3Fnuz) ? code + 128 : code);
}

template <class T>
Group quantize(const Packing& packing, const std::vector<float>& values, bool by_reciprocal) {
  const auto [low, high] = std::minmax_element(values.begin(), values.end());
  const float top = top_code(packing);
  const float span = packing.bits < 8 ? std::abs(rn<T>(*high - *low)) : std::max(std::abs(*low), std::abs(*high));
  Group group = {rn<T>(by_reciprocal ? span * (1 / top) : span / top), -*low, {}};
  for (const float value : values) {
    if (!std::isfinite(value)) return {NAN, NAN, Bytes(values.size())};
    const float shifted = packing.bits < 8 ? rn<T>(value + group.shift) : value;
    group.codes.push_back(nearest_code(packing, top, rn<T>(shifted / group.scale)));
  }
  return group;
}

}  // namespace reference
