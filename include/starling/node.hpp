#pragma once

#include <chrono>
#include <cstdint>
#include <map>
#include <memory>

#include <caf/actor.hpp>
#include <caf/typed_actor.hpp>

#include <starling/cluster.hpp>
#include <starling/control.hpp>

// A node of a cluster inside an application's own actor system.

namespace starling {

struct model_snapshot {
  struct values {
    std::vector<int64_t> shape;
    std::vector<float> reals; ///< One of the two is filled.
    std::vector<int64_t> integers;
  };

  int64_t step = 0;
  std::map<std::string, values> tensors; ///< By `state_dict` name.
};

struct model_update {
  std::string actor;
  int64_t step = 0;
  double loss = 0; ///< Of the batches of that step, or NaN if it is not known.
};

/// Is answered with the model after the newest step, and so not before the first, nor by a backup.
/// If the node ends without one, the answer is an error.
struct get_snapshot {};

/// `listener` gets each `run_event` of the node, a `model_update` for every so many steps of this
/// actor, and lastly one `run_end`.
struct subscribe {
  caf::actor listener;
  int64_t every = 1;
};

/// This actor leaves, and the rest of the cluster goes on as it can. The node ends when its servers
/// or peers have, or else its workers.
struct leave_run {};

} // namespace starling

CAF_ALLOW_UNSAFE_MESSAGE_TYPE(starling::get_snapshot)
CAF_ALLOW_UNSAFE_MESSAGE_TYPE(starling::leave_run)
CAF_ALLOW_UNSAFE_MESSAGE_TYPE(starling::model_snapshot)
CAF_ALLOW_UNSAFE_MESSAGE_TYPE(starling::model_update)
CAF_ALLOW_UNSAFE_MESSAGE_TYPE(starling::run_end)
CAF_ALLOW_UNSAFE_MESSAGE_TYPE(starling::run_event)
CAF_ALLOW_UNSAFE_MESSAGE_TYPE(starling::subscribe)

namespace starling {

using worker_handle = caf::typed_actor<caf::reacts_to<subscribe>, caf::reacts_to<leave_run>>;
using server_handle = worker_handle::extend<caf::replies_to<get_snapshot>::with<model_snapshot>,
                                            caf::reacts_to<set_learning_rate>>;
using peer_handle = server_handle::extend<caf::reacts_to<set_gossip>>;

/// Keeps the node running. It must go before the actor system does, and not inside an actor.
class embedded_node {
public:
  embedded_node(embedded_node&&) noexcept;
  embedded_node& operator=(embedded_node&&) = delete;
  /// Stops the node as SIGTERM would, and waits until it has saved its state.
  ~embedded_node();

  /// In the order of their ranks. They answer for as long as this object lives.
  const std::vector<server_handle>& servers() const;
  const std::vector<worker_handle>& workers() const;
  const std::vector<peer_handle>& peers() const;

  /// How the node has ended, if it has within `limit`.
  std::optional<run_end> wait_for(std::chrono::nanoseconds limit) const;

private:
  class state;

  explicit embedded_node(std::unique_ptr<state> own);
  friend embedded_node spawn_node(caf::actor_system&, const cluster_source&, const std::string&);

  std::unique_ptr<state> state_;
};

/// Does what `starling node` does, in `system`, which needs CAF's I/O module unless the file has
/// only one node. It reads the file and the data, so call it outside any actor. Throws
/// `setup_error`, or `run_error` if the node cannot start.
embedded_node spawn_node(caf::actor_system& system, const cluster_source& cluster,
                         const std::string& name);

} // namespace starling
