file(GLOB sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} *.cpp data/*.cpp)
starling_layer(training ${sources})
target_link_libraries(starling_training PUBLIC Starling::node PRIVATE ZLIB::ZLIB ${CMAKE_DL_LIBS})
starling_join_sources(starling_training)
# pip's files must not name the environment that built them.
target_compile_definitions(starling_training PRIVATE STARLING_TORCH_VERSION="${torch_version}"
  STARLING_TORCH_FOLDER="$<$<NOT:$<BOOL:${SKBUILD}>>:${torch_root}>")

if(TARGET LibTorch)
  file(GLOB sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} models/*.cpp)
  add_library(starling_models STATIC ${sources})
  add_library(Starling::models ALIAS starling_models)
  target_link_libraries(starling_models PUBLIC Starling::training PRIVATE LibTorch)
  starling_join_sources(starling_models)
endif()
