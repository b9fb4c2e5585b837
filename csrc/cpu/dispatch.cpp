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
bool runs_avx2_and_f16c() {
  constexpr unsigned kF16c = 1u << 29;
#if defined(_MSC_VER)
  constexpr unsigned kOsSavesState = 1u << 27, kAvx2 = 1u << 5, kVectorState = 6;
  int basic[4], extended[4];
  __cpuid(basic, 1);
  __cpuidex(extended, 7, 0);
  return (basic[2] & kF16c) && (basic[2] & kOsSavesState) && (_xgetbv(0) & kVectorState) == kVectorState &&
         (extended[1] & kAvx2);
#else
  unsigned eax, ebx, ecx, edx;
  return __builtin_cpu_supports("avx2") && __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & kF16c);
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
    if (runs_avx2_and_f16c()) list.push_back({"avx2", &avx2::kKernels});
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
