# Compiles the CUDA kernels into a fatbin. The build includes this file, and it also runs alone:
#
#   TORCH_CUDA_ARCH_LIST=All cmake -DOUTPUT=kernels.fatbin -P cmake/fatbin.cmake
#
# A fatbin holds no host code, so a build of the same sources for any system can take it through QREPACK_FATBIN.
cmake_policy(VERSION 3.18)
include(${CMAKE_CURRENT_LIST_DIR}/architectures.cmake)
get_filename_component(csrc ${CMAKE_CURRENT_LIST_DIR}/../csrc ABSOLUTE)

set(nvcc nvcc)
if(NOT "$ENV{CUDACXX}" STREQUAL "")
  file(TO_CMAKE_PATH "$ENV{CUDACXX}" nvcc)
endif()
# A fused multiply-add rounds once where quanto rounds twice.
set(nvcc_flags -fatbin -std=c++17 -fmad=false -Xfatbin=-compress-all -I${csrc})
if(NOT "$ENV{CUDAHOSTCXX}" STREQUAL "")
  list(APPEND nvcc_flags -ccbin "$ENV{CUDAHOSTCXX}")
elseif(MSVC)
  list(APPEND nvcc_flags -ccbin ${CMAKE_CXX_COMPILER})
endif()

function(fatbin_command output result)
  choose_architectures(${nvcc} architectures)
  message(STATUS "qrepack: CUDA kernels for ${architectures}")
  list(TRANSFORM architectures REPLACE "(.*)-real" "-gencode=arch=compute_\\1,code=sm_\\1")
  list(TRANSFORM architectures REPLACE "(.*)-virtual" "-gencode=arch=compute_\\1,code=compute_\\1")
  set(${result} ${nvcc} ${nvcc_flags} --threads=0 ${architectures} ${csrc}/cuda/kernels.cu -o ${output} PARENT_SCOPE)
endfunction()

if(CMAKE_SCRIPT_MODE_FILE)
  fatbin_command(${OUTPUT} command)
  execute_process(COMMAND ${command} RESULT_VARIABLE failure)
  if(failure)
    message(FATAL_ERROR "${nvcc} did not compile the kernels: ${failure}")
  endif()
endif()
