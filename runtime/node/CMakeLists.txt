starling_layer(node)
target_link_libraries(starling_node
  PUBLIC Starling::storage Starling::transport
  PRIVATE Starling::report httplib::httplib ZLIB::ZLIB)
starling_join_sources(starling_node)
