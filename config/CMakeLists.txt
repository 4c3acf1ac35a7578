starling_layer(config)
target_include_directories(starling_config PUBLIC ${PROJECT_SOURCE_DIR}/include)
target_link_libraries(starling_config PUBLIC fmt::fmt PRIVATE tomlplusplus::tomlplusplus)
starling_join_sources(starling_config)
