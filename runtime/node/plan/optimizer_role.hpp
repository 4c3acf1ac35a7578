#pragma once

#include <starling/actors/algorithms/aggregation/robust_aggregation.hpp>
#include <starling/runtime/node/plan/model_description.hpp>

namespace starling {

/// What becomes of an application's optimizer.
enum class optimizer_role : uint8_t {
  none,        ///< It has brought none, and the cluster file's is used.
  carried,     ///< Its settings go with each gradient, and the server steps by them.
  takes_steps, ///< It steps at home, and the change goes in place of a gradient.
};

/// Decides that, and makes `cluster.optimizer` the one that the server or peer is then to have.
/// Throws `config::error` if either the file or the optimizer would be passed over.
optimizer_role settle_optimizer(const config::document& file, config::cluster& cluster,
                                const robust_aggregation& guard,
                                const std::optional<own_optimizer>& own);

} // namespace starling
