# Makes the current folder's headers visible to `target` as <starling/FOLDER/...>. Each folder has
# an include root of its own, so a layer sees only those that it links: a wrong-way include fails.
function(starling_expose_headers target)
  get_filename_component(folder ${CMAKE_CURRENT_SOURCE_DIR} NAME)
  set(root ${PROJECT_BINARY_DIR}/include/${folder})
  file(MAKE_DIRECTORY ${root}/starling)
  file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR} ${root}/starling/${folder} SYMBOLIC)
  target_include_directories(${target} PUBLIC ${root})
endfunction()

# Declares the library Starling::NAME from the given sources.
function(starling_layer name)
  add_library(starling_${name} STATIC ${ARGN})
  add_library(Starling::${name} ALIAS starling_${name})
  starling_expose_headers(starling_${name})
endfunction()
