#include "cpu/fit.h"

#include "checks.h"
#include "cpu/isas.h"

namespace qrepack::cpu {
namespace {

using FitKernel = void (*)(const FitJob&, int threads);

FitKernel kernel_beside([[maybe_unused]] const Kernels* kernels) {
#if defined(QREPACK_HAS_AVX2)
  if (kernels == &avx512::kKernels || kernels == &avx512_vnni::kKernels) return avx512::fit_grids;
  if (kernels == &avx2::kKernels) return avx2::fit_grids;
#endif
#if defined(QREPACK_HAS_AVX2_VNNI)
  if (kernels == &avx2_vnni::kKernels) return avx2::fit_grids;
#endif
#if defined(QREPACK_HAS_NEON)
  if (kernels == &neon::kKernels) return neon::fit_grids;
#endif
  return portable::fit_grids;
}

}  // namespace

void fit(Buffer source, FloatType type, Shape shape, Index groups, const FitSearch& search, Buffer target,
         const Launch& launch) {
  constexpr Index kFloatBytes = sizeof(float);
  require(launch.is_on_cpu(), "only the CPU fits grids");
  check_groups(shape, groups);
  const Index group_size = shape.k / groups, start_count = search.starts.bytes / kFloatBytes;
  require(group_size > 0 && group_size <= kMaxFittedGroup, "a fitted group must have 1 to 512 values", group_size);
  require(search.bits == 2 || search.bits == 4, "only 2-bit and 4-bit codes are fitted", search.bits);
  check_buffer("source", source, shape.n * shape.k * size_of(type));
  check_buffer("shares", search.shares, shape.k * kFloatBytes);
  check_buffer("starts", search.starts, start_count * kFloatBytes);
  check_buffer("target", target, 3 * shape.n * groups * kFloatBytes);
  for (const Buffer floats : {search.shares, search.starts, target})
    require(reinterpret_cast<std::uintptr_t>(floats.data) % alignof(float) == 0, "floats must be aligned");
  check_apart(target, {source, search.shares, search.starts});
  if (shape.n == 0) return;
  const auto floats_in = [](Buffer buffer) { return reinterpret_cast<float*>(buffer.data); };
  kernel_beside(launch.kernels)(
      {source.data, type, shape, group_size, floats_in(search.shares), floats_in(search.starts), start_count,
       search.steps, (1 << search.bits) - 1, search.offsets, floats_in(target)},
      launch.threads);
}

}  // namespace qrepack::cpu
