#pragma once

#include <starling/actors/algorithms/aggregation/robust_aggregation.hpp>
#include <starling/runtime/node/plan/model_description.hpp>

namespace starling {

/// What becomes of an application's optimizer.
enum class optimizer_role : uint8_t {
  none,          ///< There is none, and the cluster file's optimizer is used.
  carried,       ///< Its settings go with each gradient, and the server steps by them.
  takes_steps,   ///< It steps locally, and the model's change is sent in place of a gradient.
  steps_replica, ///< It steps by the workers' aggregate, as under DDP.
};

/// Chooses the role, and sets `cluster.optimizer` to the optimizer of the server or peer. Throws
/// `config::error` if the file's keys or the application's optimizer would have no effect.
optimizer_role settle_optimizer(const config::document& file, config::cluster& cluster,
                                const robust_aggregation& aggregation,
                                const model_description& model);

} // namespace starling
