#pragma once

#include <map>

#include <caf/actor.hpp>

#include <starling/actors/protocol/link.hpp>
#include <starling/actors/shell/actor.hpp>

namespace starling {

/// The link to the actors of this process, which it does not keep alive. Only a simulation, which
/// has one thread, may change it once they have started.
class directory : public link {
public:
  void add(member who, caf::actor_addr address) { addresses_[who] = std::move(address); }
  void remove(member who) { addresses_.erase(who); }

  bool holds(member who) const { return addresses_.contains(who); }
  caf::actor find(member who) const { return caf::actor_cast<caf::actor>(addresses_.at(who)); }

  void carry(packet message) override {
    if (const auto found = addresses_.find(head_of(message).to); found != addresses_.end())
      deliver(found->second, std::move(message));
  }

private:
  std::map<member, caf::actor_addr> addresses_;
};

/// Sends each message to an actor here, or else to the wire, if there is one.
inline std::shared_ptr<link> route_between(std::shared_ptr<directory> local,
                                           std::shared_ptr<link> remote) {
  struct router : link {
    void carry(packet message) override {
      link& next = !remote || local->holds(head_of(message).to) ? *local : *remote;
      next.carry(std::move(message));
    }

    std::shared_ptr<directory> local;
    std::shared_ptr<link> remote;
  };
  auto made = std::make_shared<router>();
  made->local = std::move(local);
  made->remote = std::move(remote);
  return made;
}

} // namespace starling
