add_executable(starling
  cli/certs.cpp cli/check.cpp cli/child.cpp cli/control.cpp cli/main.cpp cli/report.cpp cli/run.cpp
  cli/signals.cpp cli/status.cpp cli/supervisor.cpp cli/admin_client.cpp cli/thread_limit.cpp
  bench/aggregation_bench.cpp bench/bench.cpp bench/compression_bench.cpp
  bench/kernel_bench.cpp bench/update_bench.cpp bench/wire_bench.cpp
  sweep/cell.cpp sweep/grid.cpp sweep/sweep.cpp sweep/tables.cpp)
starling_expose_headers(starling)
starling_join_sources(starling BY_FOLDER)
target_link_libraries(starling PRIVATE Starling::runtime CLI11::CLI11 LibTorch)
if(SKBUILD)
  install(TARGETS starling DESTINATION starling/bin)
endif()
