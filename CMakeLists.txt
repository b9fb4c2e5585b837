cmake_minimum_required(VERSION 3.18)
project(qrepack LANGUAGES CXX)

option(QREPACK_OPENMP "Share torch's OpenMP threads where that is safe" ON)
option(QREPACK_NATIVE_TESTS "Build the native tests instead of the Python module" OFF)
option(QREPACK_SANITIZE "Build with ASan and UBSan" OFF)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
include_directories(csrc)

# A fused multiply-add rounds once where quanto rounds twice.
if(MSVC)
  set(cxx_flags /W3 /fp:precise /permissive- /Zc:lambda /Zc:preprocessor /bigobj)
  set(avx2_flags /arch:AVX2)
  set(avx512_flags /arch:AVX512)
else()
  set(cxx_flags -Wall -Wextra -ffp-contract=off)
  set(avx2_flags -mavx2 -mf16c -mfma)
  set(avx512_flags ${avx2_flags} -mavx512f -mavx512dq -mavx512bw -mavx512vl)
  set(avx2_vnni_flags -mavxvnni)
  set(avx512_vnni_flags -mavx512vnni)
endif()
# On Windows, GCC aligns the stack to 16 bytes but spills 32-byte registers with aligned moves, which then crash.
if(MINGW AND CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  list(APPEND avx2_flags -Wa,-muse-unaligned-vector-move)
  list(APPEND avx512_flags -Wa,-muse-unaligned-vector-move)
endif()
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:${cxx_flags}>")

if(QREPACK_SANITIZE)
  add_compile_options(-fsanitize=address,undefined -fno-sanitize-recover=all)
  add_link_options(-fsanitize=address,undefined)
endif()

add_library(qrepack_core STATIC
  csrc/api.cpp csrc/cpu/dispatch.cpp csrc/cpu/files.cpp csrc/cpu/fit.cpp csrc/cpu/loading.cpp csrc/cpu/pages.cpp
  csrc/cpu/parallel.cpp)

# Compiles the kernels once more, for one instruction set. Further arguments are compiler flags.
function(add_kernels isa)
  string(TOUPPER ${isa} ISA)
  add_library(kernels_${isa} OBJECT csrc/cpu/kernels.cpp)
  if(NOT isa MATCHES "_vnni$")  # VNNI helps only the integer matmuls.
    target_sources(kernels_${isa} PRIVATE csrc/cpu/fit_kernel.cpp)
  endif()
  target_compile_definitions(kernels_${isa} PRIVATE QREPACK_ISA=${isa} QREPACK_ISA_${ISA})
  target_compile_options(kernels_${isa} PRIVATE ${ARGN})
  target_sources(qrepack_core PRIVATE $<TARGET_OBJECTS:kernels_${isa}>)
  target_compile_definitions(qrepack_core PRIVATE QREPACK_HAS_${ISA})
endfunction()

# Compiles the integer matmuls once more, for an instruction set with VNNI added.
function(add_vnni_kernels base)
  string(TOUPPER ${base} BASE)
  add_kernels(${base}_vnni ${${base}_flags} ${${base}_vnni_flags})
  target_compile_definitions(kernels_${base}_vnni PRIVATE QREPACK_ISA_${BASE} QREPACK_VNNI_BASE=${base})
endfunction()

add_kernels(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  add_kernels(avx2 ${avx2_flags})
  add_kernels(avx512 ${avx512_flags})
  add_vnni_kernels(avx512)
  # AVX-VNNI needs GCC 11 or clang 12, and an assembler that knows it.
  include(CheckCXXSourceCompiles)
  string(JOIN " " CMAKE_REQUIRED_FLAGS ${avx2_flags} ${avx2_vnni_flags})
  check_cxx_source_compiles("#include <immintrin.h>
    __m256i sums;
    int main() { sums = _mm256_dpwssd_avx_epi32(sums, sums, sums); }" QREPACK_COMPILES_AVX_VNNI)
  unset(CMAKE_REQUIRED_FLAGS)
  if(QREPACK_COMPILES_AVX_VNNI)
    add_vnni_kernels(avx2)
  endif()
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64|ARM64)$")
  add_kernels(neon)
endif()

# On Linux, torch and GCC both use libgomp, so they share one pool. Elsewhere a second OpenMP runtime in the process
# can abort it, and plain threads are used.
find_package(Threads REQUIRED)
target_link_libraries(qrepack_core PUBLIC Threads::Threads)
if(QREPACK_OPENMP AND CMAKE_SYSTEM_NAME STREQUAL "Linux" AND CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  find_package(OpenMP)
  if(OpenMP_CXX_FOUND)
    target_link_libraries(qrepack_core PUBLIC OpenMP::OpenMP_CXX)
  endif()
endif()

if(QREPACK_NATIVE_TESTS)
  add_executable(native_tests tests/native/kernels_test.cpp)
  add_executable(native_fuzz tests/native/fuzz_test.cpp)
  foreach(test native_tests native_fuzz)
    # CUDA code reads one memory through several types.
    target_compile_options(${test} PRIVATE -fno-strict-aliasing)
    target_link_libraries(${test} PRIVATE qrepack_core)
  endforeach()
else()
  find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
  find_package(pybind11 CONFIG REQUIRED)
  pybind11_add_module(_native NO_EXTRAS csrc/bindings.cpp)
  target_link_libraries(_native PRIVATE qrepack_core)
  include(cmake/cuda.cmake)
endif()
