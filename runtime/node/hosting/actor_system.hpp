#pragma once

#include <memory>

#include <caf/fwd.hpp>

namespace starling {

/// An actor system for a program that has none of its own, with the I/O module that the wire needs.
class own_actor_system {
public:
  /// Throws `shortage`.
  own_actor_system();
  own_actor_system(const own_actor_system&) = delete;
  own_actor_system& operator=(const own_actor_system&) = delete;
  /// Waits for every actor to end.
  ~own_actor_system();

  caf::actor_system& get() { return *system_; }

private:
  std::unique_ptr<caf::actor_system_config> config_;
  std::unique_ptr<caf::actor_system> system_;
};

} // namespace starling
