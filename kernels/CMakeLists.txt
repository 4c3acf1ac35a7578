starling_layer(kernels
  cpu/backend.cpp cpu/rows.cpp
  memory_pool.cpp row_math.cpp row_set.cpp tensor.cpp update.cpp vector_math.cpp)
if(STARLING_HAS_CUDA)
  target_sources(starling_kernels PRIVATE cuda/backend.cu cuda/rows.cu)
else()
  target_sources(starling_kernels PRIVATE cuda/absent.cpp)
endif()
set_source_files_properties(cpu/backend.cpp cpu/rows.cpp PROPERTIES
  COMPILE_OPTIONS $<$<NOT:$<CONFIG:Debug>>:-O3>)
target_link_libraries(starling_kernels PRIVATE hwy::hwy)
# By flag, not as OpenMP::OpenMP_CXX: the process is to have one libgomp, and that is PyTorch's.
target_compile_options(starling_kernels PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-fopenmp>)
target_link_options(starling_kernels INTERFACE -fopenmp)
