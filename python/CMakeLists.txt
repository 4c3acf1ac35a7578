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

# pybind11 and DLPack are among PyTorch's headers.
Python_add_library(starling_python MODULE WITH_SOABI
  bindings/experiments.cpp bindings/extensions.cpp bindings/module.cpp)
starling_join_sources(starling_python)
target_link_libraries(starling_python PRIVATE Starling::runtime LibTorch)
target_link_options(starling_python PRIVATE LINKER:--exclude-libs,ALL)
set_target_properties(starling_python PROPERTIES
  OUTPUT_NAME _core LIBRARY_OUTPUT_DIRECTORY ${package} CXX_VISIBILITY_PRESET hidden)

if(SKBUILD)
  install(TARGETS starling_python DESTINATION starling)
  install(FILES _starling_launcher.py DESTINATION .)
  install(FILES ${package}/built_with.json DESTINATION starling)
endif()
