// Every kernel of every instruction set, and the CUDA source on the host, against the reference. Buffers have their
// exact size, so that ASan sees any stray access, and outputs start poisoned.
#include <cstdio>
#include <cstdlib>
#include <random>
#include <stdexcept>
#include <string>

#include "api.h"
#include "cpu/dispatch.h"
#include "cpu/loading.h"
#include "host_grid.h"
#include "reference_quantize.h"

#if defined(_WIN32)
#include <io.h>
#endif

namespace {

using namespace qrepack;
using reference::Bytes;

struct Backend {
  std::string name;
  Launch launch;
  Byte poison;
};

constexpr CodeType kUnsigned = CodeType::kUnsigned;
constexpr Packing plain(int bits, CodeType type = kUnsigned) { return {Layout::kPlain, bits, type, 0, false, 0}; }
constexpr Packing tinygemm_cpu(int rows, bool halves) { return {Layout::kTinyGemmCpu, 4, kUnsigned, rows, halves, 0}; }
constexpr Packing tinygemm_cuda(int tiles) { return {Layout::kTinyGemmCuda, 4, kUnsigned, 0, false, tiles}; }
constexpr Packing marlin8(CodeType type) { return {Layout::kMarlin8, 8, type, 0, false, 0}; }
constexpr Packing kAwq = {Layout::kAwq, 4, kUnsigned, 0, false, 0},
                  kMarlin = {Layout::kMarlin, 4, kUnsigned, 0, false, 0};

// Each family holds one kind of code.
const std::vector<std::vector<Packing>> kFamilies = {
    {plain(4), tinygemm_cpu(64, true), tinygemm_cpu(64, false), tinygemm_cpu(32, true), tinygemm_cpu(32, false),
     tinygemm_cpu(16, false), tinygemm_cuda(2), tinygemm_cuda(4), tinygemm_cuda(8), kAwq, kMarlin},
    {plain(8, CodeType::kInt8), marlin8(CodeType::kInt8)},
    {plain(8, CodeType::kE4M3), marlin8(CodeType::kE4M3)},
    {plain(8, CodeType::kE4M3Fnuz)},
    {plain(8, CodeType::kE5M2)},
    {plain(2)},
};

// Halves on and off the blocks' edges, short last blocks, partial tiles, and rows that are no multiple of 16 bytes.
const std::vector<Shape> kShapes = {{256, 256}, {192, 384}, {64, 16},   {320, 144}, {128, 160}, {16, 2},
                                    {48, 128},  {176, 130}, {208, 192}, {8, 32},    {136, 128}, {4, 64},
                                    {132, 192}, {1, 1},     {5, 33},    {127, 24},  {255, 128}, {512, 640}};

std::vector<Backend> backends;
std::mt19937 generator;
int passed = 0, failed = 0;

void expect(bool holds, const std::string& what) {
  ++(holds ? passed : failed);
  if (!holds && failed <= 20) std::printf("FAILED %s\n", what.c_str());
}

std::string name_of(const Packing& packing) {
  return std::to_string(int(packing.layout)) + "/" +
         std::to_string(packing.bits + packing.block_rows + packing.inner_k_tiles);
}

std::string name_of(Shape shape) { return " " + std::to_string(shape.n) + "x" + std::to_string(shape.k) + " on "; }

Bytes random_bytes(Index count, int bits = 8) {
  Bytes bytes(count);
  for (Byte& byte : bytes) byte = Byte(generator() % (1u << bits));
  return bytes;
}

Buffer buffer(Bytes& bytes) { return {bytes.data(), Index(bytes.size())}; }

template <class T>
float value_at(const Bytes& array, Index index) {
  return T::widen(load_element<typename T::Bits>(array.data(), index));
}

bool same(float a, float b) { return (a != a && b != b) || bit_cast<std::uint32_t>(a) == bit_cast<std::uint32_t>(b); }

// Half are any bit pattern. The rest are close to each other, so that their sums round.
template <class T>
Bytes random_floats(Index count) {
  Bytes array = random_bytes(count * sizeof(typename T::Bits));
  for (Index i = 0; i < count; ++i) {
    if (generator() % 2) store_element(array.data(), i, T::narrow(float(generator() % 4096) / 1000));
  }
  return array;
}

template <class T>
Bytes small_floats(Index count, float largest) {
  Bytes array(count * sizeof(typename T::Bits));
  for (Index i = 0; i < count; ++i)
    store_element(array.data(), i, T::narrow(largest * (float(generator() % 2001) / 1000 - 1)));
  return array;
}

void test_repack(const std::vector<Packing>& family, Shape shape) {
  const Bytes codes = random_bytes(shape.n * shape.k, family[0].bits);
  std::vector<std::pair<Packing, Bytes>> packings;
  for (const Packing& packing : family) {
    if (reference::holds(packing, shape)) packings.emplace_back(packing, reference::pack(packing, shape, codes));
  }
  for (auto& [from, source] : packings) {
    for (auto& [to, expected] : packings) {
      if (from.layout == Layout::kPlain && to.layout == Layout::kPlain) continue;
      for (const Backend& backend : backends) {
        Bytes target(expected.size(), backend.poison);
        repack({buffer(source), from}, {buffer(target), to}, shape, backend.launch);
        expect(target == expected, "repack " + name_of(from) + " to " + name_of(to) + name_of(shape) + backend.name);
      }
    }
  }
}

template <class T>
void test_dequantize(FloatType type, const Packing& packing, Shape shape, Index groups, bool zero_points) {
  Bytes codes = random_bytes(shape.n * shape.k, packing.bits);
  // The first half has no NaN or infinity, each of which sends the rest of its row down a slower path.
  for (size_t i = 0; packing.bits == 8 && i < codes.size() / 2; ++i) {
    if (!std::isfinite(reference::float8(packing.type, codes[i]))) codes[i] = 0;
  }
  Bytes source = reference::pack(packing, shape, codes), scale = random_floats<T>(shape.n * groups);
  Bytes shift = zero_points ? random_bytes(shape.n * groups) : random_floats<T>(shape.n * groups);
  Scales scales = {{buffer(scale), plain(4)}, {}, type, zero_points};
  if (packing.bits < 8) scales.shift = {buffer(shift), plain(4)};
  std::vector<float> expected(codes.size());
  for (size_t i = 0; i < codes.size(); ++i) {
    const Index group = i / (shape.k / groups);
    const float factor = value_at<T>(scale, group);
    if (packing.bits == 8) {
      expected[i] = factor * (packing.type == CodeType::kInt8 ? std::int8_t(codes[i])
                                                              : reference::float8(packing.type, codes[i]));
    } else if (zero_points) {
      expected[i] = factor * std::int8_t(codes[i] - shift[group]);
    } else {
      expected[i] = reference::rn<T>(factor * codes[i]) - value_at<T>(shift, group);
    }
    expected[i] = reference::rn<T>(expected[i]);
  }
  for (const Backend& backend : backends) {
    Bytes target(codes.size() * sizeof(typename T::Bits), backend.poison);
    dequantize({buffer(source), packing}, scales, buffer(target), shape, groups, backend.launch);
    bool all = true;
    for (size_t i = 0; i < codes.size(); ++i) all &= same(value_at<T>(target, i), expected[i]);
    expect(all, "dequantize " + name_of(packing) + name_of(shape) + backend.name);
    if (!backend.launch.is_on_cpu() || (packing.layout != Layout::kPlain && packing.layout != Layout::kTinyGemmCpu))
      continue;
    const Index first = generator() % (shape.n + 1), count = generator() % (shape.n - first + 1);
    Bytes panel(count * shape.k * sizeof(typename T::Bits), backend.poison), wide(count * shape.k * 4, backend.poison);
    dequantize_panel({buffer(source), packing}, scales, buffer(panel), shape, groups, {first, count}, false,
                     backend.launch);
    dequantize_panel({buffer(source), packing}, scales, buffer(wide), shape, groups, {first, count}, true,
                     backend.launch);
    for (Index i = 0; i < count * shape.k; ++i) {
      const float value = expected[first * shape.k + i], widened = value_at<Float32>(wide, i);
      all &= same(value_at<T>(panel, i), value) && same(packing.bits == 8 ? reference::rn<T>(widened) : widened, value);
    }
    expect(all, "a panel of " + name_of(packing) + name_of(shape) + backend.name);
  }
}

template <class T>
void test_quantize(FloatType type, const Packing& packing, Index k, Bytes source) {
  const Index size = sizeof(typename T::Bits), n = source.size() / size / k;
  // The backends come in two kinds: those of the CPU divide for a scale, and the CUDA source multiplies.
  std::vector<reference::Group> groups[2];
  Bytes packed[2];
  for (const bool by_reciprocal : {false, true}) {
    Bytes codes;
    for (Index row = 0; row < n; ++row) {
      std::vector<float> values(k);
      for (Index i = 0; i < k; ++i) values[i] = value_at<T>(source, row * k + i);
      const auto& group = groups[by_reciprocal].emplace_back(reference::quantize<T>(packing, values, by_reciprocal));
      codes.insert(codes.end(), group.codes.begin(), group.codes.end());
    }
    packed[by_reciprocal] = reference::pack(packing, {n, k}, codes);
  }
  for (const Backend& backend : backends) {
    const bool is_cuda = backend.launch.kernels->alignment > 1;
    Bytes target(packed[0].size(), backend.poison), scale(n * size, backend.poison);
    Bytes shift(packing.bits < 8 ? n * size : 0, backend.poison);
    quantize(buffer(source), type, {buffer(target), packing}, buffer(scale), buffer(shift), {n, k}, backend.launch);
    bool all = target == packed[is_cuda];
    for (Index row = 0; row < n; ++row) {
      const reference::Group& group = groups[is_cuda][row];
      all &= same(value_at<T>(scale, row), group.scale);
      all &= shift.empty() || std::isnan(group.scale) || value_at<T>(shift, row) == group.shift;
    }
    expect(all, "quantize to " + name_of(packing) + name_of(Shape{n, k}) + backend.name);
  }
}

// Rows of zeros, of any bits, of halves that make ties, and of close values at any magnitude.
template <class T>
Bytes random_rows(Shape shape, float top) {
  Bytes array = random_bytes(shape.n * shape.k * sizeof(typename T::Bits));
  for (Index row = 0; row < shape.n; ++row) {
    const int kind = generator() % 8, reach = std::is_same_v<T, Float16> ? 26 : 140;
    const float unit = kind == 0 ? 0 : std::ldexp(1.0f, int(generator() % (2 * reach)) - reach - 12);
    for (Index i = 0; i < shape.k && kind != 1; ++i) {
      const float half = i == 0 ? top : i == 1 ? 0 : std::min(top, float(generator() % 64) / 2);
      const float value = kind == 2 ? half
                                    : unit * float(int(generator() % 8192) - (kind == 3   ? 8192
                                                                              : kind == 4 ? 0
                                                                                          : 4096));
      store_element(array.data(), row * shape.k + i, T::narrow(value));
    }
  }
  return array;
}

template <class T>
void test_all_quantizing(FloatType type, const Packing& packing) {
  for (const Shape shape : {Shape{1, 1}, {2, 7}, {301, 8}, {35, 33}, {67, 128}, {22, 96}, {19, 1031}, {13, 2056}}) {
    test_quantize<T>(type, packing, shape.k, random_rows<T>(shape, reference::top_code(packing)));
  }
  if constexpr (sizeof(typename T::Bits) == 2) {  // Every value, among its neighbours of both signs.
    Bytes all(2 << 16);
    for (int i = 0; i < 1 << 16; ++i) store_element(all.data(), i, std::uint16_t(i / 2 | i % 2 << 15));
    test_quantize<T>(type, packing, 256, all);
  }
}

// The weight's values in double precision, with nothing rounded, and its buffers.
template <class T>
struct RandomWeight {
  Bytes packed, scale, shift, pairs;
  std::vector<double> values;

  RandomWeight(const Packing& packing, Shape shape, Index groups, bool zero_points) {
    Bytes codes = random_bytes(shape.n * shape.k, packing.bits);
    for (size_t i = shape.k; packing.bits == 8 && i < codes.size(); ++i) {  // Only the first feature has NaNs.
      if (!std::isfinite(reference::float8(packing.type, codes[i]))) codes[i] = 0;
    }
    const bool is_plain = packing.layout == Layout::kPlain;
    packed = reference::pack(packing, is_plain ? Shape{shape.n * groups, shape.k / groups} : shape, codes);
    scale = small_floats<T>(shape.n * groups, packing.bits == 8 ? 0x1p-13f : 1);
    shift = zero_points ? random_bytes(shape.n * groups, packing.bits) : small_floats<T>(shape.n * groups, 8);
    for (size_t i = 0; i < codes.size(); ++i) {
      const Index group = i / (shape.k / groups);
      const double factor = value_at<T>(scale, group);
      const double number = packing.bits < 8                  ? codes[i]
                            : packing.type == CodeType::kInt8 ? std::int8_t(codes[i])
                                                              : reference::float8(packing.type, codes[i]);
      if (!is_plain) {  // The shifts serve as the mids.
        pairs.resize(2 * scale.size());
        const Index pair = group % groups * shape.n + group / groups;
        store_element(pairs.data(), 2 * pair, load_element<typename T::Bits>(scale.data(), group));
        store_element(pairs.data(), 2 * pair + 1, load_element<typename T::Bits>(shift.data(), group));
        values.push_back(factor * (number - 8) + value_at<T>(shift, group));
        continue;
      }
      values.push_back(factor * number - (packing.bits == 8 ? 0
                                          : zero_points     ? factor * shift[group]
                                                            : value_at<T>(shift, group)));
    }
  }
};

template <class T>
void test_matmul(FloatType type, const Packing& packing, Shape shape, Index groups, Index rows) {
  const bool is_tinygemm = packing.layout == Layout::kTinyGemmCpu, zero_points = !is_tinygemm && generator() % 2;
  RandomWeight<T> weight(packing, shape, groups, zero_points);
  Bytes input = small_floats<T>(rows * shape.k, 1), bias = small_floats<T>(generator() % 2 * shape.n, 1);
  if (rows > 2) store_element(input.data(), shape.k, T::narrow(NAN));  // It must reach no other row.
  Scales scales = {{buffer(weight.scale), plain(4)}, {}, type, zero_points};
  if (packing.bits < 8) scales.shift = {buffer(weight.shift), plain(4)};
  if (is_tinygemm) scales = {{buffer(weight.pairs), packing}, {}, type, false};
  if (rows > 3) store_element(input.data(), 3 * shape.k - 1, T::narrow(INFINITY));
  std::vector<double> sums(rows * shape.n), magnitudes(sums.size()), input_errors(sums.size());
  for (Index i = 0; i < rows * shape.n; ++i) {
    sums[i] = bias.empty() ? 0 : value_at<T>(bias, i % shape.n);
    for (Index k = 0; k < shape.k; ++k) {
      const double factor = weight.values[i % shape.n * shape.k + k];
      const double value = value_at<T>(input, i / shape.n * shape.k + k);
      sums[i] += factor * value, magnitudes[i] += std::abs(factor * value);
      // No input exceeds 1, so the integer kernels round an input no further than to a multiple of 2^-14.
      input_errors[i] += std::abs(factor * (value - std::round(value * 0x1p14) * 0x1p-14));
    }
  }
  const double rounding = std::is_same_v<T, BFloat16> ? 0x1p-8 : std::is_same_v<T, Float16> ? 0x1p-11 : 0x1p-24;
  for (const Backend& backend : backends) {
    if (is_tinygemm && !backend.launch.is_on_cpu()) continue;
    Bytes target(sums.size() * sizeof(typename T::Bits), backend.poison);
    matmul(buffer(input), rows, {buffer(weight.packed), packing}, scales, buffer(bias), buffer(target), shape, groups,
           backend.launch);
    const bool has_integer_codes = packing.type == CodeType::kInt8 || packing.type == CodeType::kUnsigned;
    const bool may_round_inputs =
        backend.launch.is_on_cpu() && has_integer_codes && !is_tinygemm && type != FloatType::kFloat32;
    bool all = true;
    for (size_t i = 0; i < sums.size(); ++i) {
      const double found = value_at<T>(target, i), input_error = may_round_inputs ? input_errors[i] : 0;
      const double allowed = rounding * std::abs(sums[i]) + 2e-6 * (magnitudes[i] + 1) + input_error;
      // A weight that is exactly zero may come out as a tiny number, which turns infinity into infinity, not NaN.
      all &= std::isfinite(sums[i]) ? std::abs(found - sums[i]) <= allowed
             : std::isnan(sums[i])  ? !std::isfinite(found)
                                    : found == sums[i];
    }
    expect(all, "matmul of " + std::to_string(rows) + " rows by " + name_of(packing) + name_of(shape) + backend.name);
  }
}

// Odd numbers of features, whose bytes mix columns; groups that fill no vector; and more groups than are taken at once.
void test_all_matmuls(const Packing& packing) {
  const std::pair<Shape, Index> cases[] = {{{64, 256}, 2}, {{37, 192}, 2},  {{1, 128}, 4},  {{3, 96}, 3},   {{2, 7}, 1},
                                           {{19, 75}, 3},  {{6, 2240}, 70}, {{133, 40}, 1}, {{9, 4608}, 36}};
  for (const auto& [shape, groups] : cases) {
    for (const Index rows : {1, 2, 3, 4, 7, 9}) {
      const Index count = packing.bits == 8 ? 1 : groups, turn = generator() % 3;
      if (turn == 0) test_matmul<BFloat16>(FloatType::kBFloat16, packing, shape, count, rows);
      if (turn == 1) test_matmul<Float16>(FloatType::kFloat16, packing, shape, count, rows);
      if (turn == 2) test_matmul<Float32>(FloatType::kFloat32, packing, shape, count, rows);
    }
  }
}

// Each size of run, on both sides of the row counts at which the integer kernels change. The shapes also have several
// panels of features, of columns and of rows, and short last ones.
void test_integer_matmuls(const Packing& packing) {
  const std::pair<Shape, Index> cases[] = {{{52, 96}, 3},  {{21, 128}, 2}, {{50, 576}, 6},  {{7, 1152}, 9},
                                           {{12, 512}, 2}, {{11, 75}, 1},  {{20, 1100}, 1}, {{5, 480}, 3}};
  for (const auto& [shape, groups] : cases) {
    for (const Index rows : {1, 6, 13, 14, 18, 25, 26, 43}) {
      const Index count = packing.bits == 8 ? 1 : groups;
      if (generator() % 2) {
        test_matmul<BFloat16>(FloatType::kBFloat16, packing, shape, count, rows);
      } else {
        test_matmul<Float16>(FloatType::kFloat16, packing, shape, count, rows);
      }
    }
  }
  test_matmul<BFloat16>(FloatType::kBFloat16, packing, {100, 64}, packing.bits == 8 ? 1 : 2, 530);
}

// The largest codes times the largest inputs, in the longest runs, give the largest sums that int32 has to hold.
void test_integer_matmul_at_its_limits(const Packing& packing, Index rows) {
  const Shape shape = {4, 512};
  const Index groups = packing.bits == 8 ? 1 : 2;
  const float code = packing.bits == 8 ? -128 : float((1 << packing.bits) - 1), largest = 2047.0f / 1024;
  Bytes packed(shape.n * shape.k * packing.bits / 8, packing.bits == 8 ? 0x80 : 0xFF);
  Bytes scale(2 * shape.n * groups), shift(scale.size()), input(2 * rows * shape.k);
  for (Index i = 0; i < shape.n * groups; ++i) store_element(scale.data(), i, Float16::narrow(0x1p-8f));
  for (Index i = 0; i < rows * shape.k; ++i) store_element(input.data(), i, Float16::narrow(-largest));
  Scales scales = {{buffer(scale), plain(4)}, {}, FloatType::kFloat16, false};
  if (packing.bits < 8) scales.shift = {buffer(shift), plain(4)};
  const auto expected = Float16::narrow(-largest * code * 0x1p-8f * float(shape.k));
  for (const Backend& backend : backends) {
    Bytes target(2 * rows * shape.n, backend.poison);
    matmul(buffer(input), rows, {buffer(packed), packing}, scales, {}, buffer(target), shape, groups, backend.launch);
    bool all = true;
    for (Index i = 0; i < rows * shape.n; ++i) all &= load_element<std::uint16_t>(target.data(), i) == expected;
    expect(all, "the largest sums of " + name_of(packing) + name_of(shape) + backend.name);
  }
}

// Inputs of one sign, as after a ReLU, add up any error that the values of a group share, while the values cancel.
void test_float32_matmul_of_one_sign(int bits) {
  const Shape shape = {128, 512}, grouped = {512, 128};
  const Bytes codes = random_bytes(shape.n * shape.k, bits);
  Bytes packed = reference::pack(plain(bits), grouped, codes), scale = small_floats<Float32>(grouped.n, 1);
  Bytes shift(scale.size()), input(shape.k * sizeof(float));
  for (Index k = 0; k < shape.k; ++k) store_element(input.data(), k, 1.0f);
  std::vector<double> sums(shape.n);
  for (Index i = 0; i < shape.n * shape.k; ++i) {
    const float factor = value_at<Float32>(scale, i / grouped.k), middle = factor * float((1 << bits) - 1) / 2;
    store_element(shift.data(), i / grouped.k, middle);
    sums[i / shape.k] += double{factor} * codes[i] - middle;
  }
  const Scales scales = {{buffer(scale), plain(4)}, Stored{buffer(shift), plain(4)}, FloatType::kFloat32, false};
  for (const Backend& backend : backends) {
    Bytes target(shape.n * sizeof(float), backend.poison);
    matmul(buffer(input), 1, {buffer(packed), plain(bits)}, scales, {}, buffer(target), shape, shape.k / grouped.k,
           backend.launch);
    double error = 0, norm = 0;
    for (Index n = 0; n < shape.n; ++n) {
      error = std::hypot(error, value_at<Float32>(target, n) - sums[n]), norm = std::hypot(norm, sums[n]);
    }
    expect(error < 3e-6 * norm,
           "float32 matmul of one sign by " + name_of(plain(bits)) + name_of(shape) + backend.name);
  }
}

enum class Shifts { kNone, kOwn, kPlain, kZeroPoints };

template <class T>
void test_scales(FloatType type, const Packing& from, const Packing& to, Index n, Index groups, Shifts shifts) {
  using reference::is_tinygemm, reference::recode_shift, reference::scale_index;
  const Index count = n * groups;
  const bool zero_points = shifts == Shifts::kZeroPoints, in_pairs = shifts == Shifts::kOwn && is_tinygemm(from);
  const Packing shift_packing = shifts == Shifts::kOwn ? from : plain(4);
  Bytes scale = random_floats<T>(count << is_tinygemm(from));
  Bytes own_shift = zero_points ? random_bytes(count) : random_floats<T>(count);
  Bytes& shift = in_pairs ? scale : own_shift;
  Scales scales = {{buffer(scale), from}, {}, type, zero_points};
  if (shifts != Shifts::kNone) scales.shift = {buffer(shift), shift_packing};

  for (const Backend& backend : backends) {
    Bytes new_scale(2 * count << is_tinygemm(to), backend.poison);
    Bytes new_shift(scales.shift && !is_tinygemm(to) ? 2 * count : 0, backend.poison);
    convert_scales(scales, {buffer(new_scale), to}, buffer(new_shift), n, groups, backend.launch);
    bool all = true;
    for (Index i = 0; i < count; ++i) {
      const auto index = [&](const Packing& packing) {
        return scale_index(packing, n, groups, i / groups, i % groups);
      };
      const float factor = value_at<T>(scale, index(from));
      all &= same(value_at<T>(new_scale, index(to)), factor);
      if (!scales.shift) continue;
      const float plain_shift =
          zero_points ? reference::rn<T>(factor * shift[i])
                      : recode_shift<T>(shift_packing, factor, value_at<T>(shift, index(shift_packing) + in_pairs));
      const float found = is_tinygemm(to) ? value_at<T>(new_scale, index(to) + 1) : value_at<T>(new_shift, index(to));
      all &= same(found, recode_shift<T>(to, factor, plain_shift));
    }
    expect(all, "scales " + name_of(from) + " to " + name_of(to) + name_of(Shape{n, groups}) + backend.name);
  }
}

void test_all_scales() {
  const Packing packings[] = {plain(4), tinygemm_cuda(2), kAwq, kMarlin};
  for (const Shape counts : {Shape{64, 1}, {192, 3}, {128, 35}, {8, 1}, {72, 17}}) {
    for (const Packing& from : packings) {
      for (const Packing& to : packings) {
        if (!reference::holds(from, {counts.n, 128}) || !reference::holds(to, {counts.n, 128})) continue;
        for (const Shifts shifts : {Shifts::kNone, Shifts::kOwn, Shifts::kPlain, Shifts::kZeroPoints}) {
          if (shifts == Shifts::kNone && reference::is_tinygemm(to)) continue;
          test_scales<BFloat16>(FloatType::kBFloat16, from, to, counts.n, counts.k, shifts);
          test_scales<Float16>(FloatType::kFloat16, from, to, counts.n, counts.k, shifts);
        }
      }
    }
  }
}

std::intptr_t handle_of(std::FILE* file) {
#if defined(_WIN32)
  return _get_osfhandle(_fileno(file));
#else
  return fileno(file);
#endif
}

// A batch must give what the kernels give for the whole weight in memory.
void test_read(const Packing& packing, Shape shape, Index groups, bool is_stored) {
  const Packing plain_codes = {Layout::kPlain, packing.bits, packing.type, 0, false, 0};
  const bool is_plain = packing.layout == Layout::kPlain;
  const Index sides = shape.n * groups * 2, bytes = shape.n * shape.k * packing.bits / 8;
  const Launch& whole = backends.front().launch;
  Bytes floats = small_floats<BFloat16>(shape.n * shape.k, 1), codes(bytes), scale(sides),
        shift(packing.bits < 8 ? sides : 0);
  const FloatType type = FloatType::kBFloat16;
  quantize(buffer(floats), type, {buffer(codes), plain_codes}, buffer(scale), buffer(shift),
           {shape.n * groups, shape.k / groups}, whole);
  Bytes expected_codes = codes, expected_scale = scale;
  if (!is_plain) {
    expected_scale.resize(2 * sides);
    repack({buffer(codes), plain_codes}, {buffer(expected_codes), packing}, shape, whole);
    convert_scales({{buffer(scale), plain_codes}, Stored{buffer(shift), plain_codes}, type, false},
                   {buffer(expected_scale), packing}, {}, shape.n, groups, whole);
  }

  const std::unique_ptr<std::FILE, int (*)(std::FILE*)> file(std::tmpfile(), std::fclose);
  const auto appended = [&](const Bytes& content) {
    const Index offset = std::ftell(file.get());
    if (!content.empty()) std::fwrite(content.data(), 1, content.size(), file.get());
    std::fflush(file.get());
    return cpu::FilePlace{handle_of(file.get()), offset};
  };
  appended(Bytes(3));
  const cpu::FilePlace scale_place = appended(scale), shift_place = appended(shift),
                       place = appended(is_stored ? codes : floats);
  for (const Backend& backend : backends) {
    if (!backend.launch.is_on_cpu()) continue;
    Bytes found(bytes, backend.poison), found_scale(expected_scale.size(), backend.poison),
        found_shift(shift.size(), backend.poison);
    cpu::WeightRead weight = {place, {},    {buffer(found), packing}, buffer(found_scale), buffer(found_shift), type,
                              shape, groups};
    std::vector<cpu::TensorRead> tensors;
    if (is_stored) weight.scale_from = scale_place, tensors.push_back({shift_place, buffer(found_shift)});
    const cpu::ReadOutcome outcome = cpu::read_batch(tensors, {weight}, backend.launch);
    const std::string what = "reading " + name_of(packing) + name_of(shape) + backend.name;
    expect(outcome.error == 0 && outcome.not_finite.empty() && found == expected_codes &&
               found_scale == expected_scale && found_shift == shift,
           what);
    weight.from.offset += 2;
    expect(cpu::read_batch(tensors, {weight}, backend.launch).error == cpu::kEndOfFile, what + " past the end");
  }
}

// Enough bytes for several threads, in tensors of every size, each stored right after the one before it.
void test_read_of_many_tensors() {
  const Bytes content = random_bytes(5 << 20);
  const std::unique_ptr<std::FILE, int (*)(std::FILE*)> file(std::tmpfile(), std::fclose);
  std::fwrite(content.data(), 1, content.size(), file.get());
  std::fflush(file.get());
  Bytes found(content.size());
  std::vector<cpu::TensorRead> tensors;
  for (Index first = 0, size = 0, end = Index(found.size()); first < end; first += size, size = 2 * size + 1) {
    tensors.insert(tensors.begin(), {{handle_of(file.get()), first}, {&found[first], lesser(size, end - first)}});
  }
  const Launch& launch = backends.front().launch;
  expect(cpu::read_batch(tensors, {}, launch).error == 0 && found == content, "reading many tensors");
  std::vector<Bytes> shown(tensors.size());
  cpu::Watchers watchers;
  for (size_t i = 0; i < tensors.size(); ++i)
    watchers[i] = [&seen = shown[i]](Buffer next) { seen.insert(seen.end(), next.data, next.data + next.bytes); };
  std::fill(found.begin(), found.end(), 0);
  cpu::read_batch(tensors, {}, launch, watchers);
  Bytes joined;
  for (auto seen = shown.rbegin(); seen != shown.rend(); ++seen)
    joined.insert(joined.end(), seen->begin(), seen->end());
  expect(joined == content, "showing each tensor to its watcher");
  tensors.front().from.offset += 1;
  const cpu::ReadOutcome cut = cpu::read_batch(tensors, {}, launch);
  expect(cut.error == cpu::kEndOfFile && cut.failed_file == handle_of(file.get()), "reading a file that is cut short");
  tensors.front().from = {-2, 0};
  const cpu::ReadOutcome refused = cpu::read_batch(tensors, {}, launch);
  expect(refused.error > 0 && refused.failed_file == -2, "reading what is no open file");
}

void test_all_reads() {
  test_read_of_many_tensors();
  for (const auto& family : kFamilies) {
    for (const Shape shape : {Shape{4, 96}, {300, 192}, {24, 24576}})
      test_read(family[0], shape, family[0].bits < 8 ? shape.k / 96 : 1, false);
  }
  for (const Packing& packing : {tinygemm_cpu(64, true), tinygemm_cpu(32, true), tinygemm_cpu(16, false)}) {
    for (const Shape shape : {Shape{2 * packing.block_rows, 128}, {10 * packing.block_rows, 1152}}) {
      for (const bool is_stored : {false, true}) test_read(packing, shape, shape.k / 128, is_stored);
    }
  }
}

// The last tile of a weight of over 2^32 bytes. Only the pages that it touches are ever backed.
void test_cuda_indexes_with_64_bits(const Packing& from, const Packing& to) {
  const Shape shape = {1 << 17, (1 << 16) + 128};
  const auto allocate = [&] {
    return std::unique_ptr<Byte, void (*)(void*)>(static_cast<Byte*>(std::malloc(shape.n * shape.k / 2)), std::free);
  };
  const auto source = allocate(), target = allocate();
  const Index source_bit = reference::bit_of(from, shape, shape.n - 1, shape.k - 1);
  const Index target_bit = reference::bit_of(to, shape, shape.n - 1, shape.k - 1);
  source.get()[source_bit / 8] = Byte(11 << source_bit % 8);
  const RepackJob job = {source.get(), from, target.get(), to, shape};
  HostGrid<false>::run_block<cuda::RepackKernel>(job, unsigned(cuda::RepackKernel::blocks(job) - 1));
  expect((target.get()[target_bit / 8] >> target_bit % 8 & 15) == 11, "64-bit " + name_of(from) + " to " + name_of(to));
}

// GCC's runtime reads CPUID and XCR0 with code of its own.
void test_instruction_sets() {
#if defined(__x86_64__) && defined(__GNUC__) && !defined(__clang__) && __GNUC__ >= 12
  const std::string avx512 = __builtin_cpu_supports("avx512vnni") ? "avx512_vnni" : "avx512";
  const std::string avx2 = __builtin_cpu_supports("avxvnni") ? "avx2_vnni" : "avx2";
  const std::string expected = __builtin_cpu_supports("x86-64-v4")   ? avx512
                               : __builtin_cpu_supports("x86-64-v3") ? avx2
                                                                     : "portable";
  expect(cpu::supported_isas().front() == expected, "choosing " + expected);
  const std::vector<std::string> isas = cpu::supported_isas();
  expect(expected == "portable" || std::count(isas.begin(), isas.end(), avx2) == 1, "offering " + avx2);
#endif
}

template <class Call>
void expect_refused(const std::string& what, Call call) {
  try {
    call();
    expect(false, "refusing " + what);
  } catch (const std::invalid_argument&) {
    expect(true, what);
  }
}

void test_refusals() {
  Bytes a(4096 + 16), b(4096);
  const Buffer source = {a.data(), 4096}, target = buffer(b);
  const Launch &cpu = backends.front().launch, &gpu = backends.back().launch;
  expect_refused("a short buffer", [&] { repack({{a.data(), 4095}, plain(4)}, {target, kAwq}, {64, 128}, cpu); });
  expect_refused("a null buffer", [&] { repack({{nullptr, 4096}, plain(4)}, {target, kAwq}, {64, 128}, cpu); });
  expect_refused("an overlap", [&] { repack({source, plain(4)}, {source, kAwq}, {64, 128}, cpu); });
  expect_refused("a bad shape", [&] { repack({source, plain(4)}, {target, kMarlin}, {32, 256}, cpu); });
  expect_refused("a negative shape", [&] { repack({source, plain(4)}, {target, kAwq}, {-64, -128}, cpu); });
  expect_refused("an overflow",
                 [&] { repack({source, plain(4)}, {target, kAwq}, {Index{1} << 40, Index{1} << 40}, cpu); });
  expect_refused("mixed widths",
                 [&] { repack({source, plain(4)}, {target, marlin8(CodeType::kE4M3)}, {64, 128}, cpu); });
  expect_refused("bad tiles", [&] { repack({source, plain(4)}, {target, tinygemm_cuda(0)}, {64, 128}, cpu); });
  expect_refused("misalignment", [&] { repack({{a.data() + 4, 4096}, plain(4)}, {target, kAwq}, {64, 128}, gpu); });
}

}  // namespace

int main() {
  for (const std::string& isa : cpu::supported_isas())
    backends.push_back({isa, {&cpu::kernels_for(isa), 3, 0, 0}, 0xCD});
  backends.push_back({"cuda-source-forward", {&cuda::KernelTable<HostGrid<false>>::get(), 1, 0, 0}, 0x00});
  backends.push_back({"cuda-source-reversed", {&cuda::KernelTable<HostGrid<true>>::get(), 1, 0, 0}, 0xFF});
  for (const Backend& backend : backends) std::printf("testing %s\n", backend.name.c_str());

  for (const auto& family : kFamilies) {
    for (const Shape shape : kShapes) {
      test_repack(family, shape);
      for (const Packing& packing : family) {
        if (!reference::holds(packing, shape) || shape.n > 320) continue;
        Index groups = 1 + generator() % 12;
        while (shape.k % groups != 0) --groups;
        test_dequantize<BFloat16>(FloatType::kBFloat16, packing, shape, groups, generator() % 2);
        test_dequantize<Float16>(FloatType::kFloat16, packing, shape, 1, generator() % 2);
        test_dequantize<Float32>(FloatType::kFloat32, packing, shape, groups, generator() % 2);
      }
    }
  }
  for (const auto& family : kFamilies) {
    test_all_quantizing<BFloat16>(FloatType::kBFloat16, family[0]);
    test_all_quantizing<Float16>(FloatType::kFloat16, family[0]);
    test_all_quantizing<Float32>(FloatType::kFloat32, family[0]);
    test_all_matmuls(family[0]);
  }
  for (const Packing& packing :
       {tinygemm_cpu(64, true), tinygemm_cpu(32, true), tinygemm_cpu(32, false), tinygemm_cpu(16, false)}) {
    for (const Index n : {16, 128, 176}) {
      test_matmul<BFloat16>(FloatType::kBFloat16, packing, {n, 256}, 2, 1);
      test_matmul<Float16>(FloatType::kFloat16, packing, {n, 96}, 3, 4);
    }
  }
  for (const Packing& packing : {plain(8, CodeType::kInt8), plain(4), plain(2)}) {
    test_integer_matmuls(packing);
    for (const Index rows : {1, 32}) test_integer_matmul_at_its_limits(packing, rows);
  }
  for (const int bits : {2, 4}) test_float32_matmul_of_one_sign(bits);
  test_all_scales();
  test_all_reads();
  for (const Packing& packing : {tinygemm_cpu(32, true), tinygemm_cuda(2), kAwq, kMarlin}) {
    test_cuda_indexes_with_64_bits(plain(4), packing);
    test_cuda_indexes_with_64_bits(packing, plain(4));
  }
  test_refusals();
  test_instruction_sets();
  std::printf("native: %d passed, %d failed\n", passed, failed);
  return failed != 0;
}
