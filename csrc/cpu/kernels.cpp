// Compiled once per instruction set, which QREPACK_ISA names. See Note [Inlining across instruction sets].
// A set with VNNI takes the vector operations of its base, which QREPACK_VNNI_BASE names.
#include "cpu/isas.h"
#include "cpu/matmul/choice.h"

#if !defined(QREPACK_VNNI_BASE)
#include "cpu/matmul/floats.h"
#include "cpu/quantize.h"
#endif

#if !defined(QREPACK_ISA_AVX512) && !defined(QREPACK_VNNI_BASE)
#include "cpu/dequantize.h"
#include "cpu/repack.h"
#include "cpu/scales.h"
#endif

namespace qrepack::cpu::QREPACK_ISA {

#if defined(QREPACK_ISA_AVX512) || defined(QREPACK_VNNI_BASE)
// The kernels that only move bytes are those of AVX2.
void repack_codes(const RepackJob& job, const Launch& launch) { avx2::kKernels.repack(job, launch); }
void convert_scale_arrays(const ScaleJob& job, const Launch& launch) { avx2::kKernels.convert_scales(job, launch); }
void dequantize_codes(const DequantizeJob& job, const Launch& launch) { avx2::kKernels.dequantize(job, launch); }
#endif

#if defined(QREPACK_VNNI_BASE)
// VNNI helps only the integer matmuls.
void quantize_floats(const QuantizeJob& job, const Launch& launch) {
  QREPACK_VNNI_BASE::kKernels.quantize(job, launch);
}
void multiply_floats(const MatmulJob& job, const Launch& launch) { QREPACK_VNNI_BASE::multiply_floats(job, launch); }
#endif

const Kernels kKernels = {repack_codes,    convert_scale_arrays, dequantize_codes,
                          quantize_floats, multiply_codes,       /*alignment=*/1};

}  // namespace qrepack::cpu::QREPACK_ISA
