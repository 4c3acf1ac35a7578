# Each source here but entry.cpp is a fuzzer.
file(GLOB sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} *.cpp)
list(REMOVE_ITEM sources entry.cpp)

add_library(starling_fuzz STATIC ${sources})
starling_expose_headers(starling_fuzz ${PROJECT_SOURCE_DIR}/test)
starling_join_sources(starling_fuzz)
target_link_libraries(starling_fuzz PRIVATE Starling::runtime Starling::models ZLIB::ZLIB)
# For one instruction set, not each that Highway has.
target_compile_options(starling_kernels PRIVATE -march=native -DHWY_COMPILE_ONLY_STATIC)

add_custom_target(fuzzers)
foreach(source ${sources})
  get_filename_component(name ${source} NAME_WE)
  add_executable(fuzz_${name} entry.cpp)
  target_compile_definitions(fuzz_${name} PRIVATE STARLING_FUZZ_TARGET=${name})
  target_link_libraries(fuzz_${name} PRIVATE starling_fuzz)
  # libFuzzer reads every counter after every input, so those of the other targets must go.
  target_link_options(fuzz_${name} PRIVATE -fsanitize=fuzzer LINKER:--gc-sections)
  add_dependencies(fuzzers fuzz_${name})
endforeach()
