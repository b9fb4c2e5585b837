// Compiled once per instruction set, which QREPACK_ISA names. See Note [Inlining across instruction sets].
#include "cpu/dequantize.h"
#include "cpu/isas.h"
#include "cpu/quantize.h"
#include "cpu/repack.h"
#include "cpu/scales.h"

namespace qrepack::cpu::QREPACK_ISA {

const Kernels kKernels = {repack_codes, convert_scale_arrays, dequantize_codes, quantize_floats, /*alignment=*/1};

}  // namespace qrepack::cpu::QREPACK_ISA
