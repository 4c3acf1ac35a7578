#pragma once

#include <starling/actors/algorithms/training_settings.hpp>
#include <starling/actors/protocol/communicator.hpp>
#include <starling/actors/protocol/registrar.hpp>
#include <starling/actors/protocol/state_machine.hpp>

namespace starling {

/// What a server knows of a run whose workers are applications' own loops.
struct application_run {
  bool has_first_values = false; ///< If not, the weights of `start` only have the right size.
  int64_t score_every = 1;
};

/// The newest checkpoint of any server, if one past `step` can be read.
using checkpoint_reader = std::function<std::optional<saved_state>(int64_t step)>;

struct server_setup {
  identity own;
  std::shared_ptr<observer> host;
  training_settings training;
  weights start;
  std::optional<int64_t> min_workers;
  std::optional<saved_state> resume_from;
  int servers = 1;
  config::replication_table replication;
  std::optional<application_run> application;
  checkpoint_reader newer_checkpoint; ///< For a backup that takes over.
  registrar_setup admission;
  int founders = 0;               ///< Workers of open groups that are started with the run.
  bool waits_for_workers = false; ///< Without limit.
  bool may_recover = false;       ///< Its workers may have the run's state from an earlier server.
};

/// A server waits for its workers, trains, stops them, and then gives its `run_result`.
/// Throws `std::runtime_error` if it cannot resume from the state that it is given.
std::unique_ptr<state_machine> make_server(server_setup setup);

} // namespace starling
