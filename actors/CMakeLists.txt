# Each folder is a target, which sees only the headers of those that it links.
function(starling_actors_folder name)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${name}/*.cpp)
  add_library(starling_${name} STATIC ${sources})
  starling_expose_headers(starling_${name} ${CMAKE_CURRENT_SOURCE_DIR}/${name})
  starling_join_sources(starling_${name})
  target_link_libraries(starling_${name} PUBLIC ${ARGN})
endfunction()

starling_actors_folder(algorithms Starling::kernels Starling::config)
starling_actors_folder(protocol starling_algorithms)
starling_actors_folder(server starling_protocol)
starling_actors_folder(worker starling_protocol)
starling_actors_folder(peer starling_protocol)
starling_actors_folder(faults starling_protocol)
starling_actors_folder(shell starling_protocol CAF::core)

add_library(starling_actors INTERFACE)
add_library(Starling::actors ALIAS starling_actors)
target_link_libraries(starling_actors INTERFACE
  starling_server starling_worker starling_peer starling_faults starling_shell)
