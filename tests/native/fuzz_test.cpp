// Calls the entry points with random packings, shapes, sizes and alignments. Each call must be refused, or stay inside
// its buffers, which end where their allocations do. Usage: native_fuzz [calls [seed]]
#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <random>
#include <stdexcept>
#include <vector>

#include "api.h"
#include "cpu/dispatch.h"
#include "host_grid.h"

namespace {

using namespace qrepack;

std::mt19937_64 generator;
std::vector<Launch> launches;
CodeType byte_type;  // Of the current call's 8-bit codes.

Index below(Index bound) { return Index(generator() % bound); }
bool one_in(Index count) { return below(count) == 0; }

template <class T>
T any_of(std::initializer_list<T> values) {
  return values.begin()[below(values.size())];
}

Index random_size() {
  if (one_in(40)) return any_of<Index>({-64, -1, 0, Index{1} << 31, Index{1} << 47, INT64_MAX, INT64_MIN});
  return any_of<Index>({1, 2, 4, 16, 32, 64, 64, 64}) * (1 + below(5));
}

Packing random_packing(int bits) {
  if (one_in(30))
    return {Layout(below(6)), int(below(10)), CodeType(below(5)), int(below(70)), one_in(2), int(below(10))};
  Layout layout = Layout::kPlain;
  if (bits == 4) layout = Layout(below(5));
  if (bits == 8 && one_in(2)) layout = Layout::kMarlin8;
  return {layout, bits, bits < 8 ? CodeType::kUnsigned : byte_type, any_of({16, 32, 64}), one_in(2), any_of({2, 4, 8})};
}

bool is_small(Index count) { return count >= 0 && count <= 1024; }

// Random bytes, usually as many as `rows * columns * bits` needs.
struct Memory {
  std::unique_ptr<Byte[]> allocation;
  Buffer buffer;

  Memory(Index rows, Index columns, Index bits) {
    Index bytes = is_small(rows) && is_small(columns) ? (rows * bits + 7) / 8 * columns : below(64);
    if (one_in(40)) bytes = std::max<Index>(0, bytes + below(9) - 4);
    const Index offset = one_in(3) ? below(16) : 0;
    allocation.reset(new Byte[offset + bytes]);
    buffer = {one_in(200) ? nullptr : allocation.get() + offset, bytes};
    const auto word = generator();
    for (Index index = 0; index < bytes; ++index) allocation[offset + index] = Byte((word + index * word / 251) >> 16);
  }
};

void fuzz_repack(int bits, Shape shape, const Launch& launch) {
  const Packing from = random_packing(bits), to = random_packing(bits);
  const Memory source(shape.n, shape.k, bits), target(shape.n, shape.k, bits);
  repack({source.buffer, from}, {target.buffer, to}, shape, launch);
  std::vector<Byte> back(source.buffer.bytes);
  repack({target.buffer, to}, {{back.data(), Index(back.size())}, from}, shape, launches.front());
  if (!back.empty() && std::memcmp(back.data(), source.buffer.data, back.size()) != 0) {
    std::printf("FAILED a round trip of %lld x %lld\n", (long long)shape.n, (long long)shape.k);
    std::exit(1);
  }
}

bool interleaves(const Packing& packing) {
  return packing.layout == Layout::kTinyGemmCpu || packing.layout == Layout::kTinyGemmCuda;
}

void fuzz_scales(int bits, Index n, Index groups, const Launch& launch) {
  const Packing from = random_packing(bits), to = random_packing(bits);
  const bool zero_points = one_in(5), has_shifts = bits < 8 || one_in(20);
  const Memory scale(n, groups, interleaves(from) ? 32 : 16), shift(n, groups, zero_points ? 8 : 16);
  const Memory target(n, groups, interleaves(to) ? 32 : 16),
      target_shift(n, groups, has_shifts && !interleaves(to) ? 16 : 0);
  Scales scales{{scale.buffer, from}, {}, FloatType(one_in(20) ? 2 : below(2)), zero_points};
  if (has_shifts) scales.shift = Stored{interleaves(from) ? scale.buffer : shift.buffer, from};
  convert_scales(scales, {target.buffer, to}, target_shift.buffer, n, groups, launch);
}

void fuzz_dequantize(int bits, Shape shape, Index groups, const Launch& launch) {
  const Packing plain{Layout::kPlain, bits, CodeType::kUnsigned, 0, false, 0};
  const auto type = FloatType(below(3));
  const Index width = type == FloatType::kFloat32 ? 32 : 16;
  const bool zero_points = one_in(3);
  const Memory codes(shape.n, shape.k, bits), values(shape.n, shape.k, width);
  const Memory scale(shape.n, groups, width), shift(shape.n, groups, zero_points ? 8 : width);
  Scales scales{{scale.buffer, plain}, {}, type, zero_points};
  if (bits < 8 || one_in(20)) scales.shift = Stored{shift.buffer, plain};
  if (one_in(3)) {
    const Rows panel = {one_in(20) ? random_size() : below(40), one_in(20) ? random_size() : below(40)};
    const bool widens = one_in(2);
    const Memory part(panel.count, shape.k, widens ? 32 : width);
    return dequantize_panel({codes.buffer, random_packing(bits)}, scales, part.buffer, shape, groups, panel, widens,
                            launch);
  }
  dequantize({codes.buffer, random_packing(bits)}, scales, values.buffer, shape, groups, launch);
}

void fuzz_quantize(int bits, Shape shape, const Launch& launch) {
  Packing packing = random_packing(bits);
  if (!one_in(10)) packing.layout = Layout::kPlain;
  const auto type = FloatType(below(3));
  const Index width = type == FloatType::kFloat32 ? 32 : 16;
  const Memory values(shape.n, shape.k, width), codes(shape.n, shape.k, bits);
  const Memory scale(shape.n, 1, width), shift(shape.n, 1, bits < 8 || one_in(20) ? width : 0);
  quantize(values.buffer, type, {codes.buffer, packing}, scale.buffer, shift.buffer, shape, launch);
}

// Random bits have every exponent, so the integer kernels would take no row of them. This makes most floats near 1.
void tame(Buffer floats) {
  for (Index index = 1; floats.data && index < floats.bytes; index += 2) {
    if (!one_in(2000)) floats.data[index] = Byte((floats.data[index] & 0x80) | 0x3F);
  }
}

void fuzz_matmul(int bits, Shape shape, Index groups, const Launch& launch) {
  Packing packing = random_packing(bits);
  if (packing.layout != Layout::kTinyGemmCpu && !one_in(10)) packing.layout = Layout::kPlain;
  if (bits == 8 && !one_in(10)) groups = 1;
  const auto type = FloatType(below(3));
  const Index width = type == FloatType::kFloat32 ? 32 : 16,
              rows = one_in(30) ? random_size() : below(one_in(4) ? 40 : 11);
  const bool zero_points = one_in(3), is_grouped = is_small(shape.n) && is_small(groups) && groups > 0;
  const Memory codes(is_grouped ? shape.n * groups : shape.n, is_grouped ? shape.k / groups : shape.k, bits);
  const Memory scale(shape.n, groups, width), shift(shape.n, groups, zero_points ? 8 : width);
  const Memory input(rows, shape.k, width), bias(shape.n, below(2), width), target(rows, shape.n, width);
  if (!one_in(4)) tame(input.buffer);
  const Packing plain{Layout::kPlain, bits, CodeType::kUnsigned, 0, false, 0};
  Scales scales{{scale.buffer, plain}, {}, type, zero_points};
  if (bits < 8 || one_in(20)) scales.shift = Stored{shift.buffer, plain};
  const Memory pairs(shape.n, groups, 2 * width);
  if (packing.layout == Layout::kTinyGemmCpu && !one_in(10)) scales = {{pairs.buffer, packing}, {}, type, false};
  matmul(input.buffer, rows, {codes.buffer, packing}, scales, bias.buffer, target.buffer, shape, groups, launch);
}

}  // namespace

int main(int count, char** arguments) {
  const long calls = count > 1 ? std::atol(arguments[1]) : 10000;
  generator.seed(count > 2 ? std::atol(arguments[2]) : 0);
  for (const std::string& isa : cpu::supported_isas()) launches.push_back({&cpu::kernels_for(isa), 2, 0, 0});
  launches.push_back({&cuda::KernelTable<HostGrid<false>>::get(), 1, 0, 0});

  long accepted[5] = {};
  for (long call = 0; call < calls; ++call) {
    const int bits = any_of({2, 4, 4, 4, 4, 8});
    byte_type = CodeType(1 + below(4));
    const Shape shape{random_size(), random_size()};
    const Index groups = one_in(10) ? random_size() : 1 + below(8);
    const Launch& launch = launches[below(launches.size())];
    try {
      if (call % 5 == 0) fuzz_repack(bits, shape, launch);
      if (call % 5 == 1) fuzz_scales(bits, shape.n, groups, launch);
      if (call % 5 == 2) fuzz_dequantize(bits, shape, groups, launch);
      if (call % 5 == 3) fuzz_quantize(bits, shape, launch);
      if (call % 5 == 4) fuzz_matmul(bits, shape, groups, launch);
      ++accepted[call % 5];
    } catch (const std::invalid_argument&) {
    }
  }
  std::printf(
      "fuzz: of %ld calls, %ld repacks, %ld conversions of scales, %ld dequantizations, %ld quantizations and "
      "%ld matmuls ran\n",
      calls, accepted[0], accepted[1], accepted[2], accepted[3], accepted[4]);
  // A fuzzer whose calls are all refused tests nothing.
  return *std::min_element(accepted, accepted + 5) < calls / 50;
}
