set(simd_sources cpu/backend.cpp cpu/packing.cpp cpu/rows.cpp cpu/selection.cpp cpu/sketch.cpp)
starling_layer(kernels ${simd_sources} cpu/top_k.cpp packing.cpp sketch.cpp sparse.cpp
  element_type.cpp memory_pool.cpp row_math.cpp row_set.cpp tensor.cpp update.cpp vector_math.cpp)
if(STARLING_HAS_CUDA)
  target_sources(starling_kernels PRIVATE
    cuda/backend.cu cuda/packing.cu cuda/rows.cu cuda/sketch.cu cuda/sparse.cu)
else()
  target_sources(starling_kernels PRIVATE cuda/absent.cpp)
endif()
# While arithmetic may trap, GCC does not vectorise a loop that chooses between two results of it.
set_source_files_properties(${simd_sources} PROPERTIES
  COMPILE_OPTIONS "$<$<NOT:$<CONFIG:Debug,Sanitize>>:-O3>;-fno-trapping-math")
target_link_libraries(starling_kernels PRIVATE hwy::hwy)
# By flag, not as OpenMP::OpenMP_CXX: the process is to have one libgomp, and that is PyTorch's.
target_compile_options(starling_kernels PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-fopenmp>)
target_link_options(starling_kernels INTERFACE -fopenmp)
