#pragma once

#include <starling/actors/interfaces.hpp>
#include <starling/actors/link.hpp>

namespace starling {

struct worker_setup {
  outlet out;
  std::shared_ptr<observer> host;
  std::shared_ptr<trainer> computer;
  flat_sizes sizes;
  config::worker_table filter;
  pace beat;
  int servers = 1;
  int lying_servers = 0;
  device where; ///< For the median of their models.
};

/// Spawns a worker, which does nothing until its first `tick`. It passes the server's models to its
/// trainer and the trainer's gradients to the server, one at a time, and reports how the run ended
/// for it. It lives on until its host kills it.
worker_actor spawn_worker(caf::actor_system& system, worker_setup setup);

} // namespace starling
