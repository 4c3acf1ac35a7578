# Compilers, their flags, and the tools that make them faster.

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
# The numerics ask for -O3 themselves. Elsewhere it only lengthens the build.
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")

# Without contraction, every SIMD target and the GPU round alike and give the same bits.
add_compile_options(
  "$<$<COMPILE_LANGUAGE:CXX>:-ffp-contract=off;-Wall;-Wextra;-Wshadow;-Wno-missing-field-initializers>"
  "$<$<COMPILE_LANGUAGE:CUDA>:-fmad=false>")
set(CMAKE_COMPILE_WARNING_AS_ERROR ${STARLING_WERROR})

find_program(STARLING_CCACHE ccache)
if(STARLING_CCACHE AND NOT CMAKE_CXX_COMPILER_LAUNCHER)
  set(CMAKE_CXX_COMPILER_LAUNCHER ${STARLING_CCACHE})
endif()

include(CheckLinkerFlag)
check_linker_flag(CXX -fuse-ld=mold STARLING_HAS_MOLD)
if(STARLING_HAS_MOLD)
  add_link_options(-fuse-ld=mold)
endif()

# A build is for the GPUs of this machine or, if nvcc knows none of them, for Turing, whose code the
# driver translates for each later GPU. tools/wheel/build names its own.
function(starling_choose_gpus result)
  execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
    OUTPUT_VARIABLE present ERROR_QUIET)
  execute_process(COMMAND ${CMAKE_CUDA_COMPILER} --list-gpu-code OUTPUT_VARIABLE known ERROR_QUIET)
  string(REGEX MATCHALL "[0-9]+" known "${known}")
  string(REPLACE . "" present "${present}")
  string(REPLACE "\n" ";" present "${present}")
  set(chosen "")
  foreach(gpu IN LISTS known)
    if(gpu IN_LIST present)
      list(APPEND chosen ${gpu})
    endif()
  endforeach()
  if(NOT chosen)
    set(chosen 75)
  endif()
  set(${result} ${chosen} PARENT_SCOPE)
endfunction()

set(STARLING_HAS_CUDA OFF)
if(STARLING_CUDA)
  find_program(CMAKE_CUDA_COMPILER nvcc HINTS ENV CUDA_HOME PATHS /usr/local/cuda PATH_SUFFIXES bin)
  # An nvcc may refuse the host's compiler, or lack its headers, as conda's often does.
  if(CMAKE_CUDA_COMPILER AND NOT DEFINED STARLING_NVCC_FAILURE)
    file(WRITE ${PROJECT_BINARY_DIR}/probe.cu "#include <cub/version.cuh>\nint main() {}\n")
    execute_process(COMMAND ${CMAKE_CUDA_COMPILER} -std=c++17 probe.cu -o probe
      WORKING_DIRECTORY ${PROJECT_BINARY_DIR} RESULT_VARIABLE STARLING_NVCC_FAILURE
      OUTPUT_QUIET ERROR_VARIABLE complaint)
    if(STARLING_NVCC_FAILURE)
      message(WARNING "${CMAKE_CUDA_COMPILER} does not work, so the CUDA kernels are left out:\n${complaint}")
    else()
      set(STARLING_NVCC_FAILURE OFF CACHE INTERNAL "")
    endif()
  endif()
  if(CMAKE_CUDA_COMPILER AND NOT STARLING_NVCC_FAILURE)
    starling_choose_gpus(gpus)
    set(CMAKE_CUDA_ARCHITECTURES ${gpus} CACHE STRING "The GPUs to compile for")
    set(CMAKE_CUDA_STANDARD 17) # The newest that CMake 3.25 can ask nvcc for.
    enable_language(CUDA)
    set(STARLING_HAS_CUDA ON)
  endif()
endif()
message(STATUS "CUDA kernels: ${STARLING_HAS_CUDA}")
