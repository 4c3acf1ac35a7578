starling_layer(actors
  admission/registry.cpp admission/statistics.cpp
  liveness/roster.cpp
  optimizer/optimizer.cpp optimizer/schedule.cpp
  aggregation.cpp gradient_filter.cpp interfaces.cpp link.cpp messages.cpp pipeline.cpp
  serialization.cpp server.cpp worker.cpp)
target_link_libraries(starling_actors PUBLIC Starling::kernels Starling::config CAF::core)
