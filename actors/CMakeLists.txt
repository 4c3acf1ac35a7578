starling_layer(actors)
target_link_libraries(starling_actors PUBLIC Starling::kernels Starling::config CAF::core)
starling_join_sources(starling_actors BY_FOLDER)
