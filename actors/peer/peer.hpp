#pragma once

#include <starling/actors/algorithms/mixing/settings.hpp>
#include <starling/actors/algorithms/training_settings.hpp>
#include <starling/actors/protocol/communicator.hpp>
#include <starling/actors/protocol/registrar.hpp>
#include <starling/actors/protocol/state_machine.hpp>

namespace starling {

struct peer_setup {
  identity own;
  std::shared_ptr<observer> host;
  std::shared_ptr<const gossip::settings> gossip;
  training_settings training; ///< For the optimizer, the length, the codec and `learn`'s rule.
  config::worker_table filter;
  weights start;
  int64_t eval_every = 1;
  std::optional<saved_state> resume_from;
  std::optional<loop_traits> loop;  ///< If the trainer is an application's.
  bool copies_first_values = false; ///< From peer-0, in place of `start`.
  registrar_setup admission;
  int founders = 0;             ///< Peers of open groups that are started with the run.
  bool waits_for_peers = false; ///< Without limit, if the file lists this one.
};

/// A peer waits for the others, trains its own model and mixes it with its neighbours', and then
/// gives a `run_result`: that of the whole run, if it is the collector. Throws
/// `std::runtime_error` if it cannot resume from the state that it is given.
std::unique_ptr<state_machine> make_peer(peer_setup setup);

} // namespace starling
