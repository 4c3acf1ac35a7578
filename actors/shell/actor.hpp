#pragma once

#include <caf/allowed_unsafe_message_type.hpp>
#include <caf/typed_actor.hpp>

#include <starling/actors/algorithms/optimizers/trainer.hpp>
#include <starling/actors/protocol/observer.hpp>
#include <starling/actors/protocol/serialization.hpp>
#include <starling/control.hpp>

// What servers, workers and peers accept: the protocol, and the messages below, which never leave a
// node.

namespace starling {

/// The host sends the first, once the link can reach the actor.
struct tick {
  bool repeats = true; ///< Whether the actor is to send itself the next.
};

/// An actor's reminder to itself.
struct deadline_alarm {};

/// Ends the actor's part in the run. A server stops its workers; a worker or peer leaves.
struct halt {
  ending end;
  /// They then turn to another server, or wait for this one to resume.
  bool spares_workers = false;
};

/// Tells a server that a worker will never return, so that it need not wait to find out.
struct worker_gone {
  int rank = 0;
  std::string reason;
};

/// Has a server or a peer take a checkpoint out of turn.
struct checkpoint_now {};

/// An actor only lets go of it, which shows that it has dealt with the messages before.
struct mailbox_token {
  std::shared_ptr<void> held;
};

} // namespace starling

CAF_ALLOW_UNSAFE_MESSAGE_TYPE(starling::checkpoint_now)
CAF_ALLOW_UNSAFE_MESSAGE_TYPE(starling::mailbox_token)
CAF_ALLOW_UNSAFE_MESSAGE_TYPE(starling::tick)
CAF_ALLOW_UNSAFE_MESSAGE_TYPE(starling::deadline_alarm)
CAF_ALLOW_UNSAFE_MESSAGE_TYPE(starling::halt)
CAF_ALLOW_UNSAFE_MESSAGE_TYPE(starling::worker_gone)
CAF_ALLOW_UNSAFE_MESSAGE_TYPE(starling::contribution)
CAF_ALLOW_UNSAFE_MESSAGE_TYPE(starling::metrics_record)

namespace starling {

template <class... Messages>
using actor_for = caf::typed_actor<caf::reacts_to<Messages>...>;

using server_actor = actor_for<pull, push, heartbeat, leave, verdict, stop, replica, share,
                               state_request, state_reply, user_metrics, tick, deadline_alarm, halt,
                               worker_gone, set_learning_rate, checkpoint_now, mailbox_token>;
using worker_actor = actor_for<model, verdict, heartbeat, stop, state_request, state_reply, tick,
                               halt, contribution, metrics_record, mailbox_token>;
using peer_actor = actor_for<beacon, transfer, transfer_ack, invitation, snapshot, peer_report,
                             roll_call, heartbeat, stop, leave, state_request, state_reply,
                             contribution, metrics_record, tick, deadline_alarm, halt,
                             set_learning_rate, set_gossip, checkpoint_now, mailbox_token>;

/// Sends `message` to the actor that it is addressed to, unless its role does not take that type.
void deliver(const caf::actor_addr& receiver, packet message);

} // namespace starling
