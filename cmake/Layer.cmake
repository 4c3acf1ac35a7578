# Makes the current folder's headers visible to `target` as <starling/FOLDER/...>. Each folder has
# an include root of its own, so a layer sees only those that it links: a wrong-way include fails.
# A second argument names another folder.
function(starling_expose_headers target)
  set(headers ${CMAKE_CURRENT_SOURCE_DIR})
  if(ARGN)
    set(headers ${ARGN})
  endif()
  get_filename_component(folder ${headers} NAME)
  set(root ${PROJECT_BINARY_DIR}/include/${folder})
  file(MAKE_DIRECTORY ${root}/starling)
  file(CREATE_LINK ${headers} ${root}/starling/${folder} SYMBOLIC)
  target_include_directories(${target} PUBLIC ${root})
endfunction()

# Compiles the sources of each folder as one file. Most of the time goes into headers and their
# templates, for the compiler and clang-tidy alike.
function(starling_join_by_folder target)
  get_target_property(sources ${target} SOURCES)
  foreach(source ${sources})
    get_filename_component(folder ${source} DIRECTORY)
    set_source_files_properties(${source} PROPERTIES UNITY_GROUP in_${folder})
  endforeach()
  set_target_properties(${target} PROPERTIES UNITY_BUILD ${STARLING_UNITY} UNITY_BUILD_MODE GROUP)
  # GCC takes a source that is included for a header.
  target_compile_options(${target} PRIVATE $<$<CXX_COMPILER_ID:GNU>:-Wno-subobject-linkage>)
endfunction()

# Declares the library Starling::NAME from the given sources.
function(starling_layer name)
  add_library(starling_${name} STATIC ${ARGN})
  add_library(Starling::${name} ALIAS starling_${name})
  starling_expose_headers(starling_${name})
endfunction()
