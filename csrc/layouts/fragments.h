// Note [Fragments]
// The tensor-core layouts are all made of one 16-byte fragment. It has four words, and word j takes codes 2j, 2j+1,
// 2j+8 and 2j+9 from a run of 16 consecutive k. With 8 bits that fills it. With 4 bits a second run, the partner,
// shares it. Word 0, from its lowest byte, with the partner's codes primed (low nibble | high nibble):
//
//     8 bits:   0      8        1      9
//     4 bits:   0|8    0'|8'    1|9    1'|9'
//
// A unit interleaves the words of kWays fragments: every word 0, then every word 1, and so on. Eight units make a
// block, which is a rectangle of the weight. A layout is then only data:
//
//     kBits, kWays
//     block()         the rectangle
//     unit(u)         where in the block unit u starts
//     step()          from one fragment of a unit to the next
//     partner()       from a run to its partner
//     kRowsOutermost  whether the blocks follow each other along k first, or along n
#pragma once

#include "layouts/scale_order.h"

namespace qrepack {

// A distance inside a block.
struct Offset {
  int n;
  int k;
};

template <class Spec>
struct Fragmented : Spec {
  static constexpr int kUnits = 8;
  static constexpr int kFragmentBytes = 16;
  static constexpr int kUnitBytes = Spec::kWays * kFragmentBytes;
  static constexpr int kBlockBytes = kUnits * kUnitBytes;
  static_assert(kBlockBytes * 8 == Spec::block().n * Spec::block().k * Spec::kBits);

  Shape shape;
  Byte flipped_bits;  // Stored bytes are the plain ones XOR this.

  QREPACK_INLINE Index bytes() const { return shape.n * shape.k * Spec::kBits / 8; }
  QREPACK_INLINE static constexpr Shape multiple() { return {Spec::block().n, Spec::block().k}; }

  // The first byte of the block that starts at row n and column k.
  QREPACK_INLINE Index block_byte(Index n, Index k) const {
    // Unsigned, so that the divisions are plain shifts.
    constexpr std::uint64_t kRows = Spec::block().n, kColumns = Spec::block().k;
    const Index index = Spec::kRowsOutermost ? n / kRows * (shape.k / kColumns) + k / kColumns
                                             : k / kColumns * (shape.n / kRows) + n / kRows;
    return index * kBlockBytes;
  }
};

}  // namespace qrepack
