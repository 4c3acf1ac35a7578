# The system's libraries. Nothing is vendored or downloaded; tools/setup installs them on Debian.

# An active conda environment is on the PATH. Its fmt or OpenSSL would not go with the system's
# spdlog and cpp-httplib, so the libraries come from there only if CMAKE_PREFIX_PATH says so.
set(CMAKE_FIND_USE_SYSTEM_ENVIRONMENT_PATH OFF)
if(DEFINED ENV{CONDA_PREFIX} AND NOT EXISTS $ENV{CONDA_PREFIX}/include/caf)
  set(CMAKE_IGNORE_PREFIX_PATH $ENV{CONDA_PREFIX})
endif()

find_path(CAF_INCLUDE_DIR caf/all.hpp) # CAF 0.17 has no CMake package.
if(NOT CAF_INCLUDE_DIR)
  list(APPEND missing CAF)
endif()
find_path(HTTPLIB_INCLUDE_DIR httplib.h) # Nor has Debian's cpp-httplib.
if(NOT HTTPLIB_INCLUDE_DIR)
  list(APPEND missing cpp-httplib)
endif()
find_path(HWY_INCLUDE_DIR hwy/highway.h) # Nor has Highway 1.0, outside Debian.
if(NOT HWY_INCLUDE_DIR)
  list(APPEND missing Highway)
endif()
foreach(package CLI11 fmt nlohmann_json OpenSSL spdlog Threads tomlplusplus ZLIB)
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
  find_library(CAF_${part}_LIBRARY NAMES caf_${part} caf_${part}_static REQUIRED)
  add_library(CAF::${part} UNKNOWN IMPORTED)
  set_target_properties(CAF::${part} PROPERTIES
    IMPORTED_LOCATION ${CAF_${part}_LIBRARY}
    INTERFACE_INCLUDE_DIRECTORIES ${CAF_INCLUDE_DIR}
    INTERFACE_LINK_LIBRARIES Threads::Threads)
endforeach()

set_property(TARGET CAF::io APPEND PROPERTY INTERFACE_LINK_LIBRARIES CAF::core)

find_library(HWY_LIBRARY hwy REQUIRED)
add_library(hwy::hwy UNKNOWN IMPORTED)
set_target_properties(hwy::hwy PROPERTIES
  IMPORTED_LOCATION ${HWY_LIBRARY} INTERFACE_INCLUDE_DIRECTORIES ${HWY_INCLUDE_DIR})

find_library(HTTPLIB_LIBRARY NAMES cpp-httplib httplib REQUIRED)
add_library(httplib::httplib UNKNOWN IMPORTED)
# The library was built with this definition, which changes the layout of its types.
set_target_properties(httplib::httplib PROPERTIES
  IMPORTED_LOCATION ${HTTPLIB_LIBRARY}
  INTERFACE_INCLUDE_DIRECTORIES ${HTTPLIB_INCLUDE_DIR}
  INTERFACE_COMPILE_DEFINITIONS CPPHTTPLIB_OPENSSL_SUPPORT
  INTERFACE_LINK_LIBRARIES OpenSSL::SSL)

unset(CMAKE_FIND_USE_SYSTEM_ENVIRONMENT_PATH)
unset(CMAKE_IGNORE_PREFIX_PATH)
