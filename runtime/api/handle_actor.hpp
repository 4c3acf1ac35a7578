#pragma once

#include <mutex>

#include <starling/node.hpp>
#include <starling/runtime/node/plan/plan.hpp>

namespace starling {

/// The newest model of a server or a peer. It does not go in a message, since a mailbox that lags
/// would then hold many.
struct model_slot {
  std::mutex mutex;
  int64_t step = 0;
  weights values;
};

/// Tells a front whom it stands for.
struct attachment {
  caf::actor inner;
};

/// The actor behind one of an application's handles. It answers for one server, worker or peer, so
/// that no subscriber or snapshot holds that up, and goes on answering when that has ended. Beside
/// the handle's messages it takes an `attachment`, and all that subscribers get.
///
/// `stop_node` is for a `leave_run` that comes before there is an actor to leave.
caf::actor spawn_handle_actor(caf::actor_system& system, member who,
                              std::shared_ptr<const plan> run, std::shared_ptr<model_slot> newest,
                              std::function<void()> stop_node);

} // namespace starling

CAF_ALLOW_UNSAFE_MESSAGE_TYPE(starling::attachment)
