#pragma once

#include <starling/actors/protocol/messages.hpp>

namespace starling {

/// Carries messages to other actors, near or far. It never blocks, and may lose what it is given.
/// While a transfer takes long to cross, the link tells its receiver of `progress` on every tick.
class link {
public:
  virtual ~link() = default;
  virtual void carry(packet message) = 0;
};

/// Whether a link may deliver `message` before earlier ones. All others keep their order.
inline bool overtakes(const packet& message) {
  return type_of(message).how == delivery::urgent;
}

} // namespace starling
