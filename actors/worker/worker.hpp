#pragma once

#include <starling/actors/algorithms/codecs/compression.hpp>
#include <starling/actors/protocol/link.hpp>
#include <starling/actors/shell/actor.hpp>

namespace starling {

struct worker_setup {
  outlet out;
  std::shared_ptr<observer> host;
  std::shared_ptr<trainer> computer;
  flat_sizes sizes;
  config::worker_table filter;
  liveness_timing timing;
  int servers = 1;
  int lying_servers = 0;
  device where; ///< For the median of their models.
  compression::settings compressed;
  int64_t steps = 1; ///< Of the run, for the schedule of local steps.
  /// For a worker that saves its own state: the checkpoint that goes with a server which has last
  /// kept this push of its, if there is one.
  std::function<std::optional<saved_state>(int64_t kept_seq)> recall;
  model_parts parts;
  std::optional<loop_traits> loop; ///< If the trainer is an application's.
};

/// Spawns a worker, which does nothing until its first `tick`. It passes the server's models to its
/// trainer and the trainer's gradients to the server, one at a time, and reports how the run ended
/// for it. It lives on until its host kills it.
worker_actor spawn_worker(caf::actor_system& system, worker_setup setup);

} // namespace starling
