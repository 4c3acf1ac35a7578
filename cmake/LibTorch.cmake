# LibTorch, from the PyTorch that STARLING_PYTHON imports. Its own CMake package is not used,
# because that of a CUDA build demands a CUDA toolkit.

if(SKBUILD AND NOT STARLING_PYTHON)
  set(STARLING_PYTHON ${Python_EXECUTABLE})
endif()
find_program(STARLING_PYTHON python3 HINTS ${PROJECT_SOURCE_DIR}/.venv/bin REQUIRED
  DOC "A Python that has PyTorch 2.11 or later")
set(find_torch
  "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])")
# pip hides the installed PyTorch from a build through PYTHONPATH, which -E ignores.
if(SKBUILD)
  execute_process(COMMAND ${STARLING_PYTHON} -E -c "${find_torch}"
    OUTPUT_VARIABLE torch_root OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
endif()
if(NOT torch_root)
  execute_process(COMMAND ${STARLING_PYTHON} -c "${find_torch}"
    OUTPUT_VARIABLE torch_root OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
endif()
set(torch_version "")
if(EXISTS "${torch_root}/version.py" AND EXISTS "${torch_root}/lib/libtorch_cpu.so")
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${torch_root}/version.py)
  file(STRINGS ${torch_root}/version.py torch_version REGEX "^__version__")
  string(REGEX MATCH "[0-9]+\\.[0-9]+\\.[0-9]+" torch_version "${torch_version}")
endif()
if(torch_version VERSION_LESS 2.11)
  # Only the built-in models and the C++ library need LibTorch, and pip installs no C++ library.
  if(SKBUILD)
    message(STATUS "No PyTorch 2.11 or later: the built-in models are left out")
    set(torch_version "")
    return()
  endif()
  message(FATAL_ERROR "${STARLING_PYTHON} has no PyTorch 2.11 or later. Run tools/setup to install "
    "it in .venv, or name a Python that has it with -DSTARLING_PYTHON=...")
endif()
message(STATUS "PyTorch ${torch_version}: ${torch_root}")

set(STARLING_TORCH_LIBRARY_DIR ${torch_root}/lib)
add_library(LibTorch INTERFACE IMPORTED)
# The wheel has its own copy of fmt, which must not hide the one that spdlog was built with.
target_compile_options(LibTorch INTERFACE "-ffile-prefix-map=${torch_root}=torch"
  "SHELL:-idirafter \"${torch_root}/include\""
  "SHELL:-idirafter \"${torch_root}/include/torch/csrc/api/include\"")
target_link_libraries(LibTorch INTERFACE
  ${STARLING_TORCH_LIBRARY_DIR}/libtorch_cpu.so ${STARLING_TORCH_LIBRARY_DIR}/libc10.so)
