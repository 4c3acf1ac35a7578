#pragma once

#include <caf/allowed_unsafe_message_type.hpp>

// Orders that an actor takes while it trains. They do not cross the network.

namespace starling {

/// Tells a server or a peer to leave its schedule for this rate. Momentum is kept.
struct set_learning_rate {
  double lr = 0;
};

/// Tells a peer to stop mixing, or to go on with it. It keeps training, and what is under way
/// arrives.
struct set_gossip {
  bool is_on = true;
};

} // namespace starling

CAF_ALLOW_UNSAFE_MESSAGE_TYPE(starling::set_learning_rate)
CAF_ALLOW_UNSAFE_MESSAGE_TYPE(starling::set_gossip)
