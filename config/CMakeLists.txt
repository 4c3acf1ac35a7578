starling_layer(config
  address.cpp cluster.cpp compression.cpp document.cpp forms.cpp nodes.cpp settings.cpp text.cpp
  toml_syntax.cpp)
target_include_directories(starling_config PUBLIC ${PROJECT_SOURCE_DIR}/include)
target_link_libraries(starling_config PUBLIC fmt::fmt PRIVATE tomlplusplus::tomlplusplus)
starling_join_by_folder(starling_config)
