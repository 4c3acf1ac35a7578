starling_layer(storage)
target_link_libraries(starling_storage
  PUBLIC Starling::actors Starling::system nlohmann_json::nlohmann_json
  PRIVATE OpenSSL::Crypto)
starling_join_sources(starling_storage)
