starling_layer(system)
target_compile_definitions(starling_system PUBLIC STARLING_VERSION="${PROJECT_VERSION}")
target_link_libraries(starling_system
  PUBLIC Starling::config spdlog::spdlog
  PRIVATE Starling::kernels nlohmann_json::nlohmann_json) # The kernels bring OpenMP.
starling_join_sources(starling_system)
