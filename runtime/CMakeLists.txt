starling_layer(runtime
  checkpoints/checkpoint_file.cpp checkpoints/checkpoint_store.cpp
  checkpoints/owner_checkpoints.cpp checkpoints/script_check.cpp
  data/dataset.cpp data/splits.cpp data/idx.cpp data/safetensors_reader.cpp data/shards.cpp
  data/safetensors_shards.cpp data/tensor_files.cpp
  external/description.cpp external/lobby.cpp external/loop_mailbox.cpp external/membership.cpp
  external/init_weights.cpp external/optimizer_role.cpp
  hosting/console.cpp hosting/credentials.cpp hosting/launch.cpp hosting/launcher.cpp
  hosting/loading.cpp hosting/parent_process.cpp hosting/session.cpp hosting/threads.cpp
  models/devices.cpp models/element_type.cpp models/learner.cpp models/module_binding.cpp
  models/module_learner.cpp models/networks.cpp models/torchscript.cpp
  watch/desk.cpp watch/exposition.cpp watch/metrics_server.cpp watch/status_board.cpp
  wire/broker.cpp wire/certificates.cpp wire/dialer.cpp wire/endpoint.cpp wire/frame_reader.cpp
  wire/handshake.cpp wire/hello.cpp wire/outbox.cpp wire/run_identity.cpp wire/scribe_stream.cpp
  wire/socket_owner.cpp wire/sockets.cpp wire/tls.cpp
  output/atomic_file.cpp output/file_lock.cpp output/recorder.cpp output/run_folder.cpp
  output/node_store.cpp output/own_files.cpp
  output/safetensors.cpp output/shared_results.cpp output/summary.cpp
  report/chart.cpp report/markup.cpp report/report.cpp report/run_files.cpp report/timeline.cpp
  simulation/adversary.cpp simulation/network.cpp simulation/simulation.cpp
  actor_system.cpp cgroups.cpp checkpoint_interval.cpp cores.cpp fork_guard.cpp local_actors.cpp
  log.cpp loss_trend.cpp monitor.cpp node.cpp plan.cpp run_results.cpp shortage.cpp
  trainer_thread.cpp workload.cpp)
target_compile_definitions(starling_runtime PUBLIC STARLING_VERSION="${PROJECT_VERSION}")
target_link_libraries(starling_runtime
  PUBLIC Starling::actors CAF::io nlohmann_json::nlohmann_json spdlog::spdlog
  PRIVATE LibTorch OpenSSL::SSL ZLIB::ZLIB ${CMAKE_DL_LIBS})
starling_join_by_folder(starling_runtime)
