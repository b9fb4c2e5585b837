#include "cpu/dispatch.h"

#include <stdexcept>

#include "cpu/isas.h"

#if defined(QREPACK_HAS_AVX2) && defined(_MSC_VER)
#include <intrin.h>
#elif defined(QREPACK_HAS_AVX2)
#include <cpuid.h>
#endif

namespace qrepack::cpu {
namespace {

#if defined(QREPACK_HAS_AVX2)
struct X86Features {
  bool has_avx2, has_avx512;
};

// The AVX2 kernels also use FMA and F16C, and the AVX-512 ones its F, DQ, BW and VL parts.
X86Features x86_features() {
  constexpr unsigned kFmaAndF16c = 1u << 12 | 1u << 29;
#if defined(_MSC_VER)
  constexpr unsigned kOsSavesState = 1u << 27, kAvx2 = 1u << 5, kAvx512 = 3u << 16 | 3u << 30;
  constexpr unsigned kAvx2State = 0x06, kAvx512State = 0xE6;
  int basic[4], extended[4];
  __cpuid(basic, 1);
  __cpuidex(extended, 7, 0);
  if ((basic[2] & kFmaAndF16c) != kFmaAndF16c || !(basic[2] & kOsSavesState)) return {false, false};
  return {(_xgetbv(0) & kAvx2State) == kAvx2State && (extended[1] & kAvx2) != 0,
          (_xgetbv(0) & kAvx512State) == kAvx512State && (extended[1] & kAvx512) == kAvx512};
#else
  unsigned eax, ebx, ecx, edx;
  if (!__get_cpuid(1, &eax, &ebx, &ecx, &edx) || (ecx & kFmaAndF16c) != kFmaAndF16c) return {false, false};
  return {__builtin_cpu_supports("avx2") != 0,
          __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
              __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl")};
#endif
}
#endif

struct Isa {
  std::string name;
  const Kernels* kernels;
};

const std::vector<Isa>& isas() {
  static const std::vector<Isa> found = [] {
    std::vector<Isa> list;
#if defined(QREPACK_HAS_AVX2)
    const X86Features features = x86_features();
    if (features.has_avx2 && features.has_avx512) list.push_back({"avx512", &avx512::kKernels});
    if (features.has_avx2) list.push_back({"avx2", &avx2::kKernels});
#endif
#if defined(QREPACK_HAS_NEON)
    list.push_back({"neon", &neon::kKernels});
#endif
    list.push_back({"portable", &portable::kKernels});
    return list;
  }();
  return found;
}

}  // namespace

std::vector<std::string> supported_isas() {
  std::vector<std::string> names;
  for (const Isa& isa : isas()) names.push_back(isa.name);
  return names;
}

const Kernels& kernels_for(const std::string& name) {
  for (const Isa& isa : isas()) {
    if (isa.name == name) return *isa.kernels;
  }
  throw std::invalid_argument("no kernels for the instruction set '" + name + "' run on this CPU");
}

}  // namespace qrepack::cpu
