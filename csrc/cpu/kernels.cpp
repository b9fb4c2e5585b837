// Compiled once per instruction set, which QREPACK_ISA names. See Note [Inlining across instruction sets].
#include "cpu/kernels.h"

#include "cpu/dequantize.h"
#include "cpu/repack.h"
#include "cpu/scales.h"

namespace qrepack::cpu::QREPACK_ISA {

const Kernels kKernels = {repack_codes, convert_scale_arrays, dequantize_codes};

}  // namespace qrepack::cpu::QREPACK_ISA
