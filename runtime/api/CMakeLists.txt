# libstarling.so, which implements the headers in include/, and the CMake package around it.

include(CMakePackageConfigHelpers)

add_library(starling_library SHARED embedded_node.cpp handle_actor.cpp join.cpp testing.cpp)
starling_expose_headers(starling_library)
set_property(TARGET starling_library PROPERTY INTERFACE_INCLUDE_DIRECTORIES) # Those are private.
starling_join_sources(starling_library)
target_link_libraries(starling_library PRIVATE Starling::runtime Starling::models)
target_compile_features(starling_library PUBLIC cxx_std_20)
target_include_directories(starling_library PUBLIC
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
set_target_properties(starling_library PROPERTIES
  OUTPUT_NAME starling EXPORT_NAME starling
  VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR}
  LINK_LIBRARY_OVERRIDE_starling_algorithms WHOLE_ARCHIVE) # Nothing here calls register_rule.

# The installed library finds the PyTorch that it was built with.
set_target_properties(starling_library PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON
  INSTALL_RPATH ${STARLING_TORCH_LIBRARY_DIR})
set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/Starling)
configure_file(${PROJECT_SOURCE_DIR}/cmake/StarlingConfig.cmake.in StarlingConfig.cmake @ONLY)
write_basic_package_version_file(StarlingConfigVersion.cmake COMPATIBILITY SameMajorVersion)
install(TARGETS starling_library EXPORT StarlingTargets)
install(DIRECTORY ${PROJECT_SOURCE_DIR}/include/starling TYPE INCLUDE)
install(EXPORT StarlingTargets NAMESPACE Starling:: DESTINATION ${package_folder})
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/StarlingConfig.cmake
  ${CMAKE_CURRENT_BINARY_DIR}/StarlingConfigVersion.cmake DESTINATION ${package_folder})
