#pragma once

#include <mutex>

#include <starling/node.hpp>
#include <starling/runtime/node/plan/plan.hpp>

namespace starling {

/// The newest model of a server or a peer. Models are not sent as messages, because the mailbox of
/// a slow handle actor would then hold many of them.
struct model_slot {
  std::mutex mutex;
  int64_t step = 0;
  weights values;
};

/// Gives a handle actor the server, worker or peer that it represents.
struct attachment {
  caf::actor inner;
};

/// The actor behind one of an application's handles. It answers in place of one server, worker or
/// peer, so that subscribers and snapshots never delay training, and it still answers after the
/// run. Beside the handle's messages, it takes an `attachment` and the messages for subscribers.
///
/// It calls `stop_node` for a `leave_run` that comes before the `attachment`.
caf::actor spawn_handle_actor(caf::actor_system& system, member who,
                              std::shared_ptr<const plan> run, std::shared_ptr<model_slot> newest,
                              std::function<void()> stop_node);

} // namespace starling

CAF_ALLOW_UNSAFE_MESSAGE_TYPE(starling::attachment)
