#include "cpu/dispatch.h"

#include <cstring>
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
  bool has_avx2, has_avx2_vnni, has_avx512, has_avx512_vnni;
};

struct CpuidLeaf {
  unsigned eax, ebx, ecx, edx;
};

CpuidLeaf cpuid(int number, int subleaf = 0) {
  CpuidLeaf leaf;
#if defined(_MSC_VER)
  int registers[4];
  __cpuidex(registers, number, subleaf);
  std::memcpy(&leaf, registers, sizeof leaf);
#else
  __cpuid_count(number, subleaf, leaf.eax, leaf.ebx, leaf.ecx, leaf.edx);
#endif
  return leaf;
}

// Tells which registers the system saves when it switches threads. The instruction faults without OSXSAVE.
unsigned saved_registers() {
#if defined(_MSC_VER)
  return unsigned(_xgetbv(0));
#else
  unsigned low, high;
  __asm__ volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
  return low;
#endif
}

// A virtual machine can hide any one feature, so each that a compiler may use is asked for. MSVC's /arch:AVX2 includes
// BMI1 and BMI2, and its /arch:AVX512 includes CD.
X86Features x86_features() {
  constexpr unsigned kFma = 1u << 12, kOsxsave = 1u << 27, kAvx = 1u << 28, kF16c = 1u << 29;
  constexpr unsigned kBmi1 = 1u << 3, kAvx2 = 1u << 5, kBmi2 = 1u << 8;
  constexpr unsigned kF = 1u << 16, kDq = 1u << 17, kCd = 1u << 28, kBw = 1u << 30, kVl = 1u << 31;
  constexpr unsigned kAvx512Vnni = 1u << 11, kAvxVnni = 1u << 4;
  constexpr unsigned kAvxRegisters = 0x06, kAvx512Registers = 0xE6;
  const auto has_all = [](unsigned found, unsigned wanted) { return (found & wanted) == wanted; };
  if (cpuid(0).eax < 7 || !has_all(cpuid(1).ecx, kFma | kOsxsave | kAvx | kF16c)) return {};
  const unsigned extended = cpuid(7).ebx, saved = saved_registers();
  return {has_all(saved, kAvxRegisters) && has_all(extended, kBmi1 | kAvx2 | kBmi2),
          cpuid(7).eax >= 1 && has_all(cpuid(7, /*subleaf=*/1).eax, kAvxVnni),
          has_all(saved, kAvx512Registers) && has_all(extended, kF | kDq | kCd | kBw | kVl),
          has_all(cpuid(7).ecx, kAvx512Vnni)};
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
    const bool has_avx512 = features.has_avx2 && features.has_avx512;
    if (has_avx512 && features.has_avx512_vnni) list.push_back({"avx512_vnni", &avx512_vnni::kKernels});
    if (has_avx512) list.push_back({"avx512", &avx512::kKernels});
#if defined(QREPACK_HAS_AVX2_VNNI)
    if (features.has_avx2 && features.has_avx2_vnni) list.push_back({"avx2_vnni", &avx2_vnni::kKernels});
#endif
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
