starling_layer(report)
target_link_libraries(starling_report PRIVATE Starling::config nlohmann_json::nlohmann_json)
starling_join_sources(starling_report)
