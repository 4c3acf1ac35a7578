#pragma once

#include <starling/actors/protocol/link.hpp>
#include <starling/actors/shell/actor.hpp>

namespace starling {

/// What a server knows of a run whose workers are applications' own loops.
struct application_run {
  bool has_first_values = false; ///< If not, those of `start` are only of the right size.
  int64_t score_every = 1;
};

struct server_setup {
  outlet out;
  std::shared_ptr<observer> host;
  pipeline::settings training;
  weights start;
  std::optional<int64_t> min_workers;
  liveness_timing timing;
  std::optional<saved_state> resume_from;
  int servers = 1;
  config::replication_table replication;
  std::optional<application_run> application;
  /// For a backup that takes over: the newest checkpoint of any server, if one past `step` can be
  /// read.
  std::function<std::optional<saved_state>(int64_t step)> newer_checkpoint;
};

/// Spawns a server, which does nothing until its first `tick`. It waits for its workers, trains,
/// stops them, and then reports a `run_result`. It lives on until its host kills it.
/// Throws `std::runtime_error` if it cannot resume from the state that it is given.
server_actor spawn_server(caf::actor_system& system, server_setup setup);

} // namespace starling
