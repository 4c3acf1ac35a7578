# Each folder is a library that sees only the headers of those it links, which stand before it.
foreach(folder system storage transport report node simulation training)
  add_subdirectory(${folder})
endforeach()

add_library(starling_runtime INTERFACE)
add_library(Starling::runtime ALIAS starling_runtime)
target_link_libraries(starling_runtime INTERFACE
  Starling::report Starling::simulation Starling::training)

# The command, the Python module and the library of models share one copy of all this, and so one
# memory pool, one log and one registry of rules.
set(layers kernels config algorithms protocol server worker peer faults shell
  system storage transport report node simulation training)
list(TRANSFORM layers REPLACE ".+" "$<TARGET_OBJECTS:starling_\\0>")
add_library(starling_core SHARED ${layers})
target_link_libraries(starling_core PRIVATE Starling::runtime
  INTERFACE spdlog::spdlog nlohmann_json::nlohmann_json CAF::io CAF::core)
foreach(usage INCLUDE_DIRECTORIES COMPILE_DEFINITIONS)
  set_property(TARGET starling_core PROPERTY INTERFACE_${usage}
    $<TARGET_PROPERTY:starling_runtime,INTERFACE_${usage}>)
endforeach()
target_link_options(starling_core PRIVATE LINKER:-Bsymbolic-functions)
starling_install_private(starling_core)
