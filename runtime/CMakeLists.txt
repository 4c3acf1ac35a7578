# Each folder is a library that sees only the headers of those it links, which stand before it.
foreach(folder system storage transport report node simulation training)
  add_subdirectory(${folder})
endforeach()

add_library(starling_runtime INTERFACE)
add_library(Starling::runtime ALIAS starling_runtime)
target_link_libraries(starling_runtime INTERFACE
  Starling::report Starling::simulation Starling::training)
