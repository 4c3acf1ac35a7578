# Makes the current folder's headers visible to `target` as <starling/FOLDER/...>. Each folder has
# an include root of its own, so a layer sees only those that it links: a wrong-way include fails.
# A second argument names another folder.
function(starling_expose_headers target)
  set(headers ${CMAKE_CURRENT_SOURCE_DIR})
  if(ARGN)
    set(headers ${ARGN})
  endif()
  file(RELATIVE_PATH folder ${PROJECT_SOURCE_DIR} ${headers})
  string(REPLACE / _ root ${folder})
  set(root ${PROJECT_BINARY_DIR}/include/${root})
  get_filename_component(parent ${root}/starling/${folder} DIRECTORY)
  file(MAKE_DIRECTORY ${parent})
  file(CREATE_LINK ${headers} ${root}/starling/${folder} SYMBOLIC)
  target_include_directories(${target} PUBLIC ${root})
endfunction()

# Compiles a target's sources as one file, or one for each folder in it with BY_FOLDER. Most of the
# time goes into headers and their templates, for the compiler and clang-tidy alike.
function(starling_join_sources target)
  get_target_property(sources ${target} SOURCES)
  foreach(source ${sources})
    set(folder "")
    if(BY_FOLDER IN_LIST ARGN)
      string(REGEX MATCH "^[a-z_]+/" folder ${source})
      string(REPLACE / "" folder "${folder}")
    endif()
    set_source_files_properties(${source} PROPERTIES UNITY_GROUP in_${folder})
  endforeach()
  set_target_properties(${target} PROPERTIES UNITY_BUILD ${STARLING_UNITY} UNITY_BUILD_MODE GROUP)
  # GCC takes a source that is included for a header.
  target_compile_options(${target} PRIVATE $<$<COMPILE_LANG_AND_ID:CXX,GNU>:-Wno-subobject-linkage>)
endfunction()

# Declares the library Starling::NAME from the given sources or, without any, from all in the folder.
function(starling_layer name)
  set(sources ${ARGN})
  if(NOT sources)
    file(GLOB_RECURSE sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} *.cpp)
  endif()
  add_library(starling_${name} STATIC ${sources})
  add_library(Starling::${name} ALIAS starling_${name})
  starling_expose_headers(starling_${name})
endfunction()

include(GNUInstallDirs)
if(SKBUILD)
  set(STARLING_PRIVATE_DIR starling/lib)
else()
  set(STARLING_PRIVATE_DIR ${CMAKE_INSTALL_LIBDIR}/starling)
endif()

# Installs `target` in `folder`, where it finds Starling's private libraries by a relative path.
function(starling_install target folder)
  file(RELATIVE_PATH way /${folder} /${STARLING_PRIVATE_DIR})
  set_target_properties(${target} PROPERTIES INSTALL_RPATH $ORIGIN/${way})
  install(TARGETS ${target} DESTINATION ${folder})
endfunction()

# The private libraries are in one folder, in the build too, since one loads the other from there.
function(starling_install_private target)
  set_target_properties(${target} PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
  starling_install(${target} ${STARLING_PRIVATE_DIR})
endfunction()
