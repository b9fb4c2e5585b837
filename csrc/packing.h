#pragma once

#include "codes.h"
#include "layouts/awq.h"
#include "layouts/marlin.h"
#include "layouts/plain.h"
#include "layouts/tinygemm_cpu.h"
#include "layouts/tinygemm_cuda.h"

namespace qrepack {

enum class Layout { kPlain, kTinyGemmCpu, kTinyGemmCuda, kAwq, kMarlin, kMarlin8 };

// A layout and its parameters, as chosen at run time.
struct Packing {
  Layout layout;
  int bits;
  CodeType type;
  int block_rows;     // tinygemm_cpu only
  bool pairs_halves;  // tinygemm_cpu only
  int inner_k_tiles;  // tinygemm_cuda only
};

// Calls `visitor` with the layout's own type, so that what follows is compiled for that layout.
template <class Visitor>
QREPACK_INLINE auto visit_layout(const Packing& packing, Shape shape, Visitor&& visitor) {
  switch (packing.layout) {
    case Layout::kTinyGemmCpu:
      return visitor(TinyGemmCpu{shape, packing.block_rows, packing.pairs_halves});
    case Layout::kTinyGemmCuda:
      if (packing.inner_k_tiles == 2) return visitor(TinyGemmCuda<2>{{}, shape, 0});
      if (packing.inner_k_tiles == 4) return visitor(TinyGemmCuda<4>{{}, shape, 0});
      return visitor(TinyGemmCuda<8>{{}, shape, 0});
    case Layout::kAwq:
      return visitor(Awq{{}, shape, 0});
    case Layout::kMarlin:
      return visitor(Marlin{{}, shape, 0});
    case Layout::kMarlin8:  // vLLM's kernel takes int8 as q + 128.
      return visitor(Marlin8{{}, shape, Byte(packing.type == CodeType::kInt8 ? 0x80 : 0)});
    default:
      return visitor(Plain{shape, packing.bits});
  }
}

}  // namespace qrepack
