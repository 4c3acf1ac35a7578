# The package `starling`: importable from build/site, and what pip installs.

set(Python_EXECUTABLE ${STARLING_PYTHON})
find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)

set(package ${PROJECT_BINARY_DIR}/site/starling)
file(GLOB sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}
  *.py starling/*.py starling/*.pyi starling/py.typed)
file(MAKE_DIRECTORY ${package})
foreach(source ${sources})
  file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/${source} ${package}/../${source} SYMBOLIC)
endforeach()
file(CONFIGURE OUTPUT ${package}/built_with.json
  CONTENT [[{"starling": "@PROJECT_VERSION@", "torch": "@torch_version@"}]] @ONLY)

# PyTorch ships pybind11 and DLPack. Only those are linked into an include folder, so the bindings
# cannot include LibTorch by mistake.
set(headers ${CMAKE_CURRENT_BINARY_DIR}/include)
file(MAKE_DIRECTORY ${headers}/dlpack)
file(CREATE_LINK ${torch_root}/include/pybind11 ${headers}/pybind11 SYMBOLIC)
file(CREATE_LINK ${torch_root}/include/ATen/dlpack.h ${headers}/dlpack/dlpack.h SYMBOLIC)

Python_add_library(starling_python MODULE WITH_SOABI
  bindings/experiments.cpp bindings/extensions.cpp bindings/loop.cpp bindings/module.cpp)
starling_join_sources(starling_python)
target_include_directories(starling_python SYSTEM PRIVATE ${headers})
target_link_libraries(starling_python PRIVATE Starling::runtime)
target_link_options(starling_python PRIVATE LINKER:--exclude-libs,ALL)
set_target_properties(starling_python PROPERTIES
  OUTPUT_NAME _core LIBRARY_OUTPUT_DIRECTORY ${package} CXX_VISIBILITY_PRESET hidden)

if(SKBUILD)
  install(TARGETS starling_python DESTINATION starling)
  install(FILES _starling_launcher.py DESTINATION .)
  install(FILES ${package}/built_with.json DESTINATION starling)
endif()
