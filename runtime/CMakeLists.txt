file(GLOB_RECURSE sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} *.cpp)
list(FILTER sources EXCLUDE REGEX "^api/")
starling_layer(runtime ${sources})
target_compile_definitions(starling_runtime PUBLIC STARLING_VERSION="${PROJECT_VERSION}")
target_link_libraries(starling_runtime
  PUBLIC Starling::actors CAF::io nlohmann_json::nlohmann_json spdlog::spdlog
  PRIVATE LibTorch httplib::httplib OpenSSL::SSL ZLIB::ZLIB ${CMAKE_DL_LIBS})
starling_join_sources(starling_runtime BY_FOLDER)
