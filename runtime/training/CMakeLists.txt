starling_layer(training)
target_link_libraries(starling_training
  PUBLIC Starling::node
  PRIVATE LibTorch ZLIB::ZLIB ${CMAKE_DL_LIBS})
starling_join_sources(starling_training)
