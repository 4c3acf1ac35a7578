#pragma once

#include <caf/allowed_unsafe_message_type.hpp>
#include <caf/typed_actor.hpp>

#include <starling/actors/protocol/link.hpp>
#include <starling/actors/protocol/state_machine.hpp>
#include <starling/control.hpp>

namespace starling {

/// An actor only lets go of this token, which shows that it has dealt with the messages before.
struct mailbox_token {
  std::shared_ptr<void> held;
};

} // namespace starling

// These never leave a node as CAF messages, so CAF need not serialise them.
CAF_ALLOW_UNSAFE_MESSAGE_TYPE(starling::packet)
CAF_ALLOW_UNSAFE_MESSAGE_TYPE(starling::tick)
CAF_ALLOW_UNSAFE_MESSAGE_TYPE(starling::wake_up)
CAF_ALLOW_UNSAFE_MESSAGE_TYPE(starling::contribution)
CAF_ALLOW_UNSAFE_MESSAGE_TYPE(starling::early_bucket)
CAF_ALLOW_UNSAFE_MESSAGE_TYPE(starling::metrics_record)
CAF_ALLOW_UNSAFE_MESSAGE_TYPE(starling::saved_loop)
CAF_ALLOW_UNSAFE_MESSAGE_TYPE(starling::deal_wish)
CAF_ALLOW_UNSAFE_MESSAGE_TYPE(starling::halt)
CAF_ALLOW_UNSAFE_MESSAGE_TYPE(starling::worker_gone)
CAF_ALLOW_UNSAFE_MESSAGE_TYPE(starling::checkpoint_now)
CAF_ALLOW_UNSAFE_MESSAGE_TYPE(starling::admission_order)
CAF_ALLOW_UNSAFE_MESSAGE_TYPE(starling::mailbox_token)

namespace starling {

template <class... Messages>
using actor_for = caf::typed_actor<caf::reacts_to<Messages>...>;

/// The CAF actor of a server, a worker or a peer.
using member_actor = actor_for<packet, tick, wake_up, contribution, early_bucket, metrics_record,
                               saved_loop, deal_wish, halt, worker_gone, checkpoint_now,
                               set_learning_rate, set_gossip, admission_order, mailbox_token>;

struct actor_setup {
  member self;
  duration tick_interval;
  std::unique_ptr<state_machine> machine;
  std::shared_ptr<link> out;
  std::shared_ptr<trainer> computer; ///< A server has none.
  std::shared_ptr<observer> host;    ///< It gets the result.
};

/// Spawns an actor that feeds a state machine its inputs and carries out the effects. The actor
/// does nothing until its first `tick`, and lives on until its host kills it.
caf::actor spawn_member(caf::actor_system& system, actor_setup setup);

void deliver(const caf::actor_addr& receiver, packet message);

} // namespace starling
