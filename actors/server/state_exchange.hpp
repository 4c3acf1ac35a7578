#pragma once

#include <starling/actors/protocol/communicator.hpp>
#include <starling/actors/server/pipeline.hpp>
#include <starling/actors/server/worker_roster.hpp>

namespace starling {

/// Takes the first weights of an application's model from its workers, and gives them the final
/// weights.
class server_state_exchange {
public:
  /// The references must outlive it.
  server_state_exchange(pipeline& training, communicator& comm, const worker_roster& workers,
                        bool needs_first_weights)
      : training_(training),
        comm_(comm),
        workers_(workers),
        needs_first_weights_(needs_first_weights) {}

  bool lacks_first_weights() const { return needs_first_weights_ && training_.version() == 0; }

  /// Asks the lowest rank once enough workers are there. Where workers may lie, it asks all.
  void request_first_weights();
  void note_restart(member worker) { asked_.erase(worker); }

  void forget(member worker) {
    asked_.erase(worker);
    answered_.erase(worker);
  }

  /// Returns why the run cannot start, if that is now certain.
  std::optional<std::string> take(const state_reply& reply);

  void send_final_weights(member worker, loop_brief brief);

private:
  struct candidate {
    weights values;
    int votes = 0;
  };

  pipeline& training_;
  communicator& comm_;
  const worker_roster& workers_;
  bool needs_first_weights_;
  std::set<member> asked_;
  std::set<member> answered_;
  std::vector<candidate> candidates_; ///< All differ.
  std::optional<member> final_scorer_;
};

} // namespace starling
