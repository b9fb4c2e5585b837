// Proves the shortcuts of csrc/cuda/division.h: every finite 16-bit float, divided by every ordinary scale.
#include "cuda/division.h"

#include <cmath>
#include <cstdio>
#include <vector>

#include "codes.h"

namespace {

using namespace qrepack;

// Every code is 0 for quotients under this, so only their sign matters.
constexpr float kNegligible = 0x1p-100f;

template <class T>
bool rounds_alike(float quick, float exact) {
  if (std::abs(exact) < kNegligible)
    return std::abs(quick) < 2 * kNegligible && std::signbit(quick) == std::signbit(exact);
  return quick == exact || T::narrow(quick) == T::narrow(exact);
}

template <class T>
bool holds_for(const char* name) {
  std::vector<float> values;
  for (int bits = 0; bits < 1 << 16; ++bits) {
    if (std::isfinite(T::widen(std::uint16_t(bits)))) values.push_back(T::widen(std::uint16_t(bits)));
  }
  long long pairs = 0, wrong = 0;
  for (const float scale : values) {
    if (!is_ordinary(scale)) continue;
    const float reciprocal = 1 / scale;
    for (const float value : values)
      wrong += !rounds_alike<T>(cuda::quick_quotient<T>(value, scale, reciprocal), value / scale);
    pairs += values.size();
  }
  std::printf("division: %lld of %lld pairs of %s differ\n", wrong, pairs, name);
  return pairs > 0 && wrong == 0;
}

}  // namespace

int main() {
  const bool for_bfloat16 = holds_for<BFloat16>("bfloat16"), for_float16 = holds_for<Float16>("float16");
  return !(for_bfloat16 && for_float16);
}
