starling_layer(transport)
target_link_libraries(starling_transport
  PUBLIC Starling::actors Starling::system CAF::io
  PRIVATE OpenSSL::SSL)
starling_join_sources(starling_transport)
# It needs the kernel's tcp_info, which clashes with the C library's.
set_source_files_properties(bypass/path.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
