#pragma once

#include <starling/actors/algorithms/mixing/settings.hpp>
#include <starling/actors/protocol/link.hpp>
#include <starling/actors/shell/actor.hpp>

namespace starling {

struct peer_setup {
  outlet out;
  std::shared_ptr<observer> host;
  std::shared_ptr<trainer> computer;
  std::shared_ptr<const gossip::settings> gossip;
  pipeline::settings training; ///< For the optimizer, the length, the codec and `learn`'s rule.
  config::worker_table filter;
  weights start;
  liveness_timing timing;
  int64_t eval_every = 1;
  std::optional<saved_state> resume_from;
  std::optional<loop_traits> loop;  ///< If the trainer is an application's.
  bool copies_first_values = false; ///< From peer-0, in place of `start`.
};

/// Spawns a peer, which does nothing until its first `tick`. It waits for the others, trains its
/// own model and mixes it with its neighbours', and then reports a `run_result`: the run's, if it
/// is the collector. It lives on until its host kills it. Throws `std::runtime_error` if it cannot
/// resume from the state that it is given.
peer_actor spawn_peer(caf::actor_system& system, peer_setup setup);

} // namespace starling
