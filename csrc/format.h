#pragma once

#include "layouts/plain.h"
#include "layouts/tinygemm_cpu.h"

namespace qrepack {

enum class Layout { kPlain, kTinyGemmCpu };

// A layout and its parameters, as chosen at run time.
struct Format {
  Layout layout;
  int bits;
  int block_rows;     // tinygemm_cpu only
  bool pairs_halves;  // tinygemm_cpu only
};

// Calls `visitor` with the layout's own type, so that what follows is compiled for that layout.
template <class Visitor>
QREPACK_INLINE auto visit_layout(const Format& format, Shape shape, Visitor&& visitor) {
  if (format.layout == Layout::kTinyGemmCpu) return visitor(TinyGemmCpu{shape, format.block_rows, format.pairs_halves});
  return visitor(Plain{shape, format.bits});
}

}  // namespace qrepack
