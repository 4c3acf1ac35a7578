set(targets checkpoints frames idx messages safetensors sparse)
list(TRANSFORM targets APPEND .cpp OUTPUT_VARIABLE target_sources)

if(NOT STARLING_FUZZ) # Only so that the linter knows how to read them.
  add_library(starling_fuzz OBJECT EXCLUDE_FROM_ALL ${target_sources} entry.cpp)
  starling_join_sources(starling_fuzz)
  target_link_libraries(starling_fuzz PRIVATE starling_test_support Starling::runtime)
  target_compile_definitions(starling_fuzz PRIVATE STARLING_FUZZ_TARGET=frames)
  return()
endif()

# The layers would bring the actors, LibTorch and OpenMP, and take several times as long to build.
function(sources_of layer pattern)
  get_target_property(sources starling_${layer} SOURCES)
  list(FILTER sources INCLUDE REGEX "^(${pattern})")
  get_target_property(folder starling_${layer} SOURCE_DIR)
  list(TRANSFORM sources PREPEND ${folder}/)
  set(${layer}_sources ${sources} PARENT_SCOPE)
endfunction()
sources_of(kernels ".")
sources_of(actors
  "admission|aggregation|compression|extensions/adapters|message|optimizer|pipeline|serialization")
sources_of(system "cgroups|facts|run_identity|shortage")
sources_of(storage "checkpoints/checkpoint_file|folder/atomic_file|safetensors/")
sources_of(transport "admission/hello|frames/")
sources_of(node "plan/model_description|workload/dataset")
sources_of(training "data/(idx|tensor_files)")

add_library(starling_fuzz STATIC ${kernels_sources} ${actors_sources} ${system_sources}
  ${storage_sources} ${transport_sources} ${node_sources} ${training_sources} ${target_sources})
starling_expose_headers(starling_fuzz ${PROJECT_SOURCE_DIR}/test)
starling_join_sources(starling_fuzz)
# For one instruction set, not each that Highway has.
set_source_files_properties(${kernels_sources} PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON
  COMPILE_OPTIONS "-march=native;-DHWY_COMPILE_ONLY_STATIC")
target_include_directories(starling_fuzz PRIVATE
  $<TARGET_PROPERTY:starling_runtime,INTERFACE_INCLUDE_DIRECTORIES>)
target_compile_definitions(starling_fuzz PRIVATE STARLING_VERSION="${PROJECT_VERSION}")
# LibTorch's 16-bit floats are all in its headers.
target_compile_options(starling_fuzz PRIVATE $<TARGET_PROPERTY:LibTorch,INTERFACE_COMPILE_OPTIONS>)
target_link_libraries(starling_fuzz PRIVATE
  Starling::config CAF::core hwy::hwy OpenSSL::Crypto ZLIB::ZLIB)

add_custom_target(fuzzers)
foreach(name ${targets})
  add_executable(fuzz_${name} entry.cpp)
  target_compile_definitions(fuzz_${name} PRIVATE STARLING_FUZZ_TARGET=${name})
  target_link_libraries(fuzz_${name} PRIVATE starling_fuzz)
  # libFuzzer reads every counter after every input, so those of the other targets must go.
  target_link_options(fuzz_${name} PRIVATE -fsanitize=fuzzer LINKER:--gc-sections)
  add_dependencies(fuzzers fuzz_${name})
endforeach()
