// Registers the entry points with Python. qrepack/_native.pyi gives their types.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "api.h"
#include "cpu/dispatch.h"
#include "cpu/fit.h"
#include "cpu/loading.h"
#include "cpu/pages.h"
#include "cuda/runtime.h"

namespace py = pybind11;
using namespace qrepack;

// Python passes the small structs as tuples, which cost a tenth of what instances of a bound class do.
template <class Struct, class... Fields>
struct TupleCaster {
  PYBIND11_TYPE_CASTER(Struct, py::detail::const_name("tuple"));

  bool load(py::handle source, bool converts) {
    py::detail::make_caster<std::tuple<Fields...>> fields;
    if (!fields.load(source, converts)) return false;
    value = std::apply([](auto... each) { return Struct{each...}; },
                       py::detail::cast_op<std::tuple<Fields...>>(std::move(fields)));
    return true;
  }
};

struct Address {
  std::uintptr_t number;
  operator Byte*() const { return reinterpret_cast<Byte*>(number); }
};

namespace pybind11::detail {

template <>
struct type_caster<Address> {
  PYBIND11_TYPE_CASTER(Address, const_name("int"));

  bool load(handle source, bool) {
    value.number = source.cast<std::uintptr_t>();
    return true;
  }
};

// clang-format off
template <> struct type_caster<Buffer> : TupleCaster<Buffer, Address, Index> {};
template <> struct type_caster<Shape> : TupleCaster<Shape, Index, Index> {};
template <> struct type_caster<Rows> : TupleCaster<Rows, Index, Index> {};
template <> struct type_caster<Stored> : TupleCaster<Stored, Buffer, Packing> {};
template <> struct type_caster<Scales> : TupleCaster<Scales, Stored, std::optional<Stored>, FloatType, bool> {};
template <> struct type_caster<cpu::FitSearch> : TupleCaster<cpu::FitSearch, Buffer, Buffer, int, int, cpu::Offsets> {};
template <> struct type_caster<cpu::FilePlace> : TupleCaster<cpu::FilePlace, std::intptr_t, Index> {};
template <> struct type_caster<cpu::TensorRead> : TupleCaster<cpu::TensorRead, cpu::FilePlace, Buffer> {};
template <> struct type_caster<cpu::WeightRead> : TupleCaster<
    cpu::WeightRead, cpu::FilePlace, std::optional<cpu::FilePlace>, Stored, Buffer, Buffer, FloatType, Shape, Index> {};
// clang-format on

}  // namespace pybind11::detail

// Each watcher is a Python function that takes a memoryview. Its errors are printed, since no thread may throw.
static cpu::ReadOutcome read_batch(const std::vector<cpu::TensorRead>& tensors,
                                   const std::vector<cpu::WeightRead>& weights, const Launch& launch,
                                   const std::map<Index, py::function>& functions) {
  cpu::Watchers watchers;
  for (const auto& [index, function] : functions) {
    watchers[index] = [call = py::handle(function)](Buffer bytes) {
      const py::gil_scoped_acquire gil;
      try {
        call(py::memoryview::from_memory(static_cast<const void*>(bytes.data), bytes.bytes));
      } catch (py::error_already_set& error) {
        error.discard_as_unraisable("a watcher of read_batch");
      }
    };
  }
  const py::gil_scoped_release without_gil;
  return cpu::read_batch(tensors, weights, launch, watchers);
}

PYBIND11_MODULE(_native, module) {
  py::enum_<Layout>(module, "Layout")
      .value("plain", Layout::kPlain)
      .value("tinygemm_cpu", Layout::kTinyGemmCpu)
      .value("tinygemm_cuda", Layout::kTinyGemmCuda)
      .value("awq", Layout::kAwq)
      .value("marlin", Layout::kMarlin)
      .value("marlin8", Layout::kMarlin8);
  py::enum_<CodeType>(module, "CodeType")
      .value("uint8", CodeType::kUnsigned)
      .value("int8", CodeType::kInt8)
      .value("float8_e4m3fn", CodeType::kE4M3)
      .value("float8_e4m3fnuz", CodeType::kE4M3Fnuz)
      .value("float8_e5m2", CodeType::kE5M2);
  py::enum_<FloatType>(module, "FloatType")
      .value("bfloat16", FloatType::kBFloat16)
      .value("float16", FloatType::kFloat16)
      .value("float32", FloatType::kFloat32);

  py::class_<Packing>(module, "Packing").def(py::init<Layout, int, CodeType, int, bool, int>());
  py::class_<Launch>(module, "Launch")
      .def_static("cpu",
                  [](const std::string& isa, int threads) { return Launch{&cpu::kernels_for(isa), threads, 0, 0}; })
      .def_static("cuda",
                  [](int device, std::uintptr_t stream) { return Launch{&cuda::kernels(), 1, device, stream}; });

  const py::call_guard<py::gil_scoped_release> without_gil;
  module.def("repack", &repack, without_gil);
  module.def("convert_scales", &convert_scales, without_gil);
  module.def("dequantize", &dequantize, without_gil);
  module.def("dequantize_panel", &dequantize_panel, without_gil);
  module.def("quantize", &quantize, without_gil);
  py::enum_<cpu::Offsets>(module, "Offsets")
      .value("shifts", cpu::Offsets::kShifts)
      .value("zero_points", cpu::Offsets::kZeroPoints)
      .value("middle", cpu::Offsets::kMiddle);
  module.def("fit", &cpu::fit, without_gil);
  module.def("matmul", &matmul, without_gil);
  py::class_<PreparedMatmul>(module, "PreparedMatmul")
      .def(py::init<Stored, Scales, Shape, Index>())
      .def(
          "run",
          [](const PreparedMatmul& self, Address input, Index rows, Address codes, Address scale, Address shift,
             Address bias, Address target,
             const Launch& launch) { self.run(input, rows, codes, scale, shift, bias, target, launch); },
          without_gil);
  module.def("prefault", &cpu::prefault, without_gil);
  py::class_<cpu::ReadOutcome>(module, "ReadOutcome")
      .def_readonly("failed_file", &cpu::ReadOutcome::failed_file)
      .def_readonly("error", &cpu::ReadOutcome::error)
      .def_readonly("not_finite", &cpu::ReadOutcome::not_finite);
  module.def("read_batch", &read_batch);
  module.def("read_cached", &cpu::read_cached, without_gil);
  module.def("read_ahead", &cpu::read_ahead, without_gil);
  module.def("supported_isas", &cpu::supported_isas);
  module.attr("has_cuda") = cuda::kIsBuilt;
  module.def("why_cuda_unavailable", &cuda::why_unavailable, without_gil);
}
