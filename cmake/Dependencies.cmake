# The system's libraries. Nothing is vendored or downloaded; tools/setup installs them on Debian.

find_path(CAF_INCLUDE_DIR caf/all.hpp) # CAF 0.17 has no CMake package.
if(NOT CAF_INCLUDE_DIR)
  list(APPEND missing CAF)
endif()
find_path(HTTPLIB_INCLUDE_DIR httplib.h) # Nor has Debian's cpp-httplib.
if(NOT HTTPLIB_INCLUDE_DIR)
  list(APPEND missing cpp-httplib)
endif()
foreach(package CLI11 fmt hwy nlohmann_json OpenSSL spdlog Threads tomlplusplus ZLIB)
  find_package(${package} QUIET)
  if(NOT ${package}_FOUND)
    list(APPEND missing ${package})
  endif()
endforeach()
if(missing)
  file(STRINGS ${PROJECT_SOURCE_DIR}/tools/packages.txt libraries REGEX "^library ")
  list(TRANSFORM libraries REPLACE "^library +apt +([^ ]+).*" "\\1")
  list(JOIN libraries " " libraries)
  list(JOIN missing ", " missing)
  message(FATAL_ERROR "Starling needs ${missing}. On Debian:\n  sudo apt install ${libraries}")
endif()

foreach(part core io)
  find_library(CAF_${part}_LIBRARY caf_${part} REQUIRED)
  add_library(CAF::${part} SHARED IMPORTED)
  set_target_properties(CAF::${part} PROPERTIES
    IMPORTED_LOCATION ${CAF_${part}_LIBRARY}
    INTERFACE_INCLUDE_DIRECTORIES ${CAF_INCLUDE_DIR}
    INTERFACE_LINK_LIBRARIES Threads::Threads)
endforeach()

find_library(HTTPLIB_LIBRARY cpp-httplib REQUIRED)
add_library(httplib::httplib SHARED IMPORTED)
# The library was built with this definition, which changes the layout of its types.
set_target_properties(httplib::httplib PROPERTIES
  IMPORTED_LOCATION ${HTTPLIB_LIBRARY}
  INTERFACE_INCLUDE_DIRECTORIES ${HTTPLIB_INCLUDE_DIR}
  INTERFACE_COMPILE_DEFINITIONS CPPHTTPLIB_OPENSSL_SUPPORT)
