# Embeds the CUDA kernels in _native, if nvcc is there or a fatbin is given. Environment variables steer it:
#   QREPACK_CUDA           1 makes a missing nvcc an error, 0 leaves the kernels out
#   QREPACK_FATBIN         a fatbin that cmake/fatbin.cmake made from these sources, in place of nvcc
#   TORCH_CUDA_ARCH_LIST   the architectures, as torch spells them
include(${CMAKE_CURRENT_LIST_DIR}/fatbin.cmake)

if("$ENV{QREPACK_CUDA}" STREQUAL "0")
  set(why_no_kernels "QREPACK_CUDA is 0")
elseif(NOT "$ENV{QREPACK_FATBIN}" STREQUAL "")
  get_filename_component(fatbin "$ENV{QREPACK_FATBIN}" ABSOLUTE)
  if(NOT EXISTS ${fatbin})
    message(FATAL_ERROR "QREPACK_FATBIN is ${fatbin}, which does not exist. cmake/fatbin.cmake makes one.")
  endif()
  message(STATUS "qrepack: CUDA kernels from ${fatbin}")
else()
  # An nvcc may be too old for these flags, or refuse the host's compiler.
  file(WRITE ${CMAKE_BINARY_DIR}/trial.cu "#include <cuda_bf16.h>\n__global__ void trial() {}\n")
  execute_process(COMMAND ${nvcc} ${nvcc_flags} --threads=0 trial.cu WORKING_DIRECTORY ${CMAKE_BINARY_DIR}
    RESULT_VARIABLE failure OUTPUT_VARIABLE complaint ERROR_VARIABLE complaint)
  if(failure)
    set(why_no_kernels "no working nvcc 11.2 or newer was found (${nvcc}: ${failure}) ${complaint}")
  else()
    set(fatbin ${CMAKE_BINARY_DIR}/kernels.fatbin)
    fatbin_command(${fatbin} command)
    file(GLOB_RECURSE headers CONFIGURE_DEPENDS ${csrc}/*.h)
    list(FILTER headers EXCLUDE REGEX "/csrc/cpu/")
    add_custom_command(OUTPUT ${fatbin} COMMAND ${command} DEPENDS ${csrc}/cuda/kernels.cu ${headers} VERBATIM)
  endif()
endif()

if(fatbin)
  set(embed ${CMAKE_CURRENT_LIST_DIR}/embed.cmake)
  add_custom_command(OUTPUT fatbin.cpp COMMAND ${CMAKE_COMMAND} -DINPUT=${fatbin} -DOUTPUT=fatbin.cpp -P ${embed}
    DEPENDS ${fatbin} ${embed} VERBATIM)
  target_sources(_native PRIVATE csrc/cuda/driver.cpp csrc/cuda/runtime.cpp ${CMAKE_BINARY_DIR}/fatbin.cpp)
  target_link_libraries(_native PRIVATE ${CMAKE_DL_LIBS})
elseif("$ENV{QREPACK_CUDA}" STREQUAL "1")
  message(FATAL_ERROR "QREPACK_CUDA is 1, but ${why_no_kernels}\nSet CUDA_HOME, CUDACXX or QREPACK_FATBIN.")
else()
  message(STATUS "qrepack: no CUDA kernels, so the CPU will repack for GPUs: ${why_no_kernels}")
  target_sources(_native PRIVATE csrc/cuda/absent.cpp)
endif()
