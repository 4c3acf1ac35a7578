#pragma once

#include <map>

#include <caf/actor.hpp>

#include <starling/actors/protocol/link.hpp>
#include <starling/actors/shell/actor.hpp>

namespace starling {

/// The link to the actors of this process. It is filled before any of them starts, and does not
/// keep them alive.
class directory : public link {
public:
  void add(member who, caf::actor_addr address) { addresses_[who] = std::move(address); }
  bool holds(member who) const { return addresses_.contains(who); }
  caf::actor find(member who) const { return caf::actor_cast<caf::actor>(addresses_.at(who)); }

  void carry(packet message) override {
    const auto& address = addresses_.at(head_of(message).to);
    deliver(address, std::move(message));
  }

private:
  std::map<member, caf::actor_addr> addresses_;
};

} // namespace starling
