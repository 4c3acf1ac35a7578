# A mock CUDA runtime, which runs the kernels' PTX on the CPU: see docs/gpu.md.

# It knows the launch functions of one version of CUDA, and the instructions that this emits for
# Turing, which is what a machine without a GPU compiles for.
if(NOT STARLING_HAS_CUDA OR NOT CMAKE_CUDA_COMPILER_VERSION MATCHES "^13\\.0\\."
    OR NOT CMAKE_CUDA_ARCHITECTURES STREQUAL "75")
  message(STATUS "No mock GPU: it needs nvcc 13.0 and CMAKE_CUDA_ARCHITECTURES=75")
  return()
endif()

# nvcc leaves the very PTX that it puts into the library, so the kernels are compiled only once.
set(kept ${CMAKE_CURRENT_BINARY_DIR}/nvcc)
file(MAKE_DIRECTORY ${kept})
target_compile_options(starling_kernels PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:--keep;--keep-dir=${kept}>")
set(translator ${CMAKE_CURRENT_SOURCE_DIR}/translate_ptx.py)
set(translated ${CMAKE_CURRENT_BINARY_DIR}/translated_kernels.cpp)
add_custom_command(OUTPUT ${translated}
  COMMAND ${STARLING_PYTHON} ${translator} ${kept}/cuda.ptx ${translated}
  DEPENDS ${translator} "$<FILTER:$<TARGET_OBJECTS:starling_kernels>,INCLUDE,cuda\\.cu\\.o$>" VERBATIM)
# PTX's integers wrap, and it reads the same memory as different types.
set_source_files_properties(${translated} PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON
  COMPILE_OPTIONS "-O1;-w;-fwrapv;-fno-strict-aliasing")

# Objects and not an archive, so that the linker prefers them to the real runtime.
file(GLOB sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} *.cpp)
add_library(starling_gpu_mock OBJECT ${sources} ${translated})
starling_expose_headers(starling_gpu_mock)
starling_join_sources(starling_gpu_mock)
target_include_directories(starling_gpu_mock SYSTEM PUBLIC ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
add_dependencies(starling_gpu_mock starling_kernels)
