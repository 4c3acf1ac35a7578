#pragma once

#include <functional>
#include <map>
#include <vector>

#include <caf/actor.hpp>
#include <caf/actor_system.hpp>
#include <caf/actor_system_config.hpp>

#include <starling/config/forms.hpp>

namespace starling {

/// An actor system on one thread and a virtual clock. Nothing runs and no time passes until it is
/// told to, and the same calls give the same run.
class virtual_system {
public:
  virtual_system();
  virtual_system(const virtual_system&) = delete;
  virtual_system& operator=(const virtual_system&) = delete;
  /// Lets actors that were told to exit do so.
  ~virtual_system();

  caf::actor_system& get() { return system_; }
  duration now() { return system_.clock().now().time_since_epoch(); }

  /// Calls `action` when `pause` has passed. Those that are due together keep their order.
  void after(duration pause, std::function<void()> action);

  /// Lets the actors run until all are idle.
  void settle();

  /// Settles, then moves to the next timer that is due by `until`, fires it and settles again.
  /// Returns whether there was one.
  bool step(duration until = duration::max());

  void pass(duration time);

private:
  struct testing_config : caf::actor_system_config {
    testing_config();
  };

  testing_config config_;
  caf::actor_system system_;
  std::multimap<duration, std::function<void()>> actions_;
};

} // namespace starling
