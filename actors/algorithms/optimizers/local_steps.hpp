#pragma once

#include <starling/actors/algorithms/optimizers/contribution.hpp>
#include <starling/actors/algorithms/optimizers/optimizer.hpp>

namespace starling {

/// What some local steps come to, beside their change.
struct step_tally {
  int64_t steps = 0;
  contribution total{.loss = 0}; ///< Without a gradient.

  void add(const contribution& computed);
};

/// A worker's own steps from one model of the server's. Their change is sent in place of a
/// gradient, and the server's optimizer is then the outer one: that is FedAvg (McMahan et al.,
/// AISTATS 2017), local SGD, and DiLoCo (Douillard et al., arXiv:2311.08105).
class local_steps {
public:
  /// The schedule runs over the steps of all `rounds`, of which `round` are done. `parts` must
  /// outlive it.
  local_steps(config::worker_table keys, const trained_tensors& parts, int64_t round,
              int64_t rounds, weights start, saved_state optimizer);

  /// Where the next gradient is to be computed.
  const weights& current() const { return current_; }
  int64_t taken() const { return tally_.steps; }

  /// Takes a step. After the last, returns the start less the end, with the buffers, examples and
  /// loss of all. A step that is not finite ends them at once, with a change that is not.
  std::optional<contribution> take(const contribution& computed);

  /// For the next round. After a step that was not finite, it is the one given.
  const saved_state& optimizer_state() const { return state_; }

private:
  config::worker_table keys_;
  const trained_tensors& parts_;
  int64_t round_;
  int64_t rounds_;
  tensor start_;
  weights current_;
  saved_state state_;
  std::unique_ptr<optimizer> optimizer_;
  step_tally tally_;
};

} // namespace starling
