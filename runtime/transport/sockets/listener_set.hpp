#pragma once

#include <utility>
#include <vector>

#include <caf/io/abstract_broker.hpp>
#include <caf/io/doorman.hpp>

#include <starling/runtime/system/file_descriptor.hpp>

namespace starling::wire {

/// The listening sockets of a broker.
class listener_set {
public:
  explicit listener_set(caf::io::abstract_broker* broker) : broker_(broker) {}

  caf::io::accept_handle add(file_descriptor socket) {
    return handles_.emplace_back(broker_->add_doorman(socket.release()));
  }

  bool empty() const { return handles_.empty(); }

  /// While it is paused, callers wait in the kernel's queue.
  void set_paused(bool is_paused) {
    if (std::exchange(is_paused_, is_paused) == is_paused)
      return;
    for (const auto& handle : handles_)
      if (is_paused)
        broker_->halt(handle);
      else
        broker_->trigger(handle);
  }

  /// Only closes the descriptors. CAF would shut the sockets down, for their duplicates too.
  void release() {
    for (const auto& handle : std::exchange(handles_, {}))
      if (const auto listener = broker_->take(handle))
        listener->remove_from_loop();
  }

private:
  caf::io::abstract_broker* broker_;
  std::vector<caf::io::accept_handle> handles_;
  bool is_paused_ = false;
};

} // namespace starling::wire
