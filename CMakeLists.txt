cmake_minimum_required(VERSION 3.25)
project(Starling VERSION 0.1.0 LANGUAGES CXX)

option(STARLING_TESTS "Build the tests" ON)
option(STARLING_CUDA "Build the CUDA kernels if nvcc is found" ON)
option(STARLING_FUZZ "Build the fuzzers, with the compiler and flags of the preset fuzz" OFF)
option(STARLING_MODULE "Build the Python package" ON)
option(STARLING_UNITY "Compile several sources at once, which shortens a full build" ON)
option(STARLING_WERROR "Treat warnings as errors" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)

include(cmake/Toolchain.cmake)
include(cmake/Dependencies.cmake)
include(cmake/LibTorch.cmake)
include(cmake/Layer.cmake)

add_subdirectory(kernels)
add_subdirectory(config)
add_subdirectory(actors)
add_subdirectory(runtime)
add_subdirectory(tools)

if(NOT SKBUILD)
  add_subdirectory(runtime/api)
endif()

if(STARLING_MODULE)
  add_subdirectory(python python_module) # build/python is a file, which tools/setup writes.
endif()

if(STARLING_TESTS)
  enable_testing()
  add_subdirectory(test)
endif()

if(STARLING_FUZZ)
  add_subdirectory(test/fuzz)
endif()

# No time of a run is spent in these, and -O1 compiles them in two thirds of the time.
foreach(target starling starling_config starling_library starling_python starling_report starling_system
    starling_torch)
  if(TARGET ${target})
    target_compile_options(${target} PRIVATE $<$<CONFIG:Release>:-O1>)
  endif()
endforeach()
