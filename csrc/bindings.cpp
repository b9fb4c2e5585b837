// Registers the entry points with Python. qrepack/_native.pyi gives their types.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "api.h"
#include "cpu/arena.h"
#include "cpu/dispatch.h"
#include "cpu/pages.h"
#include "cuda/runtime.h"

namespace py = pybind11;
using namespace qrepack;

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

  py::class_<Buffer>(module, "Buffer")
      .def(
          py::init([](std::uintptr_t address, Index bytes) { return Buffer{reinterpret_cast<Byte*>(address), bytes}; }))
      .def_property_readonly("address", [](Buffer self) { return reinterpret_cast<std::uintptr_t>(self.data); })
      .def_readonly("size", &Buffer::bytes);
  py::class_<Format>(module, "Format").def(py::init<Layout, int, CodeType, int, bool, int>());
  py::class_<Launch>(module, "Launch")
      .def_static("cpu",
                  [](const std::string& isa, int threads) { return Launch{&cpu::kernels_for(isa), threads, 0, 0}; })
      .def_static("cuda",
                  [](int device, std::uintptr_t stream) { return Launch{&cuda::kernels(), 1, device, stream}; });
  py::class_<Stored>(module, "Stored").def(py::init<Buffer, Format>());
  py::class_<Scales>(module, "Scales").def(py::init<Stored, std::optional<Stored>, FloatType, bool>());
  py::class_<Shape>(module, "Shape").def(py::init<Index, Index>());

  const py::call_guard<py::gil_scoped_release> without_gil;
  module.def("repack", &repack, without_gil);
  module.def("convert_scales", &convert_scales, without_gil);
  module.def("dequantize", &dequantize, without_gil);
  module.def("quantize", &quantize, without_gil);
  module.def("matmul", &matmul, without_gil);
  module.def("prefault", &cpu::prefault, without_gil);
  module.def("is_backed", &cpu::is_backed);
  py::class_<cpu::Allocation>(module, "Allocation", py::buffer_protocol()).def_buffer([](cpu::Allocation& self) {
    return py::buffer_info(self.buffer().data, self.buffer().bytes);
  });
  py::class_<cpu::Arena>(module, "Arena").def(py::init<>()).def("allocate", &cpu::Arena::allocate, without_gil);
  module.def("read_cached", &cpu::read_cached, without_gil);
  module.def("read_ahead", &cpu::read_ahead, without_gil);
  module.def("supported_isas", &cpu::supported_isas);
  module.attr("has_cuda") = cuda::kIsBuilt;
  module.def("why_cuda_unavailable", &cuda::why_unavailable, without_gil);
}
