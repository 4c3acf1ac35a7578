#pragma once

#include <functional>

#include <starling/actors/protocol/message_queue.hpp>

namespace starling {

/// Calls a function after some time, on the caller's clock.
using timer = std::function<void(duration, std::function<void()>)>;

/// One direction of a link of limited bandwidth, which its messages share. It does as the wire
/// does: it queues them, lets the urgent ones overtake, and tells of the `progress` of the rest.
class throttle {
public:
  /// Called when a message begins to pass, with how long that takes.
  using sink = std::function<void(message_queue::item, duration)>;

  throttle(double bytes_per_second, duration tick, timer after, sink begin)
      : bytes_per_second_(bytes_per_second),
        tick_(tick),
        after_(std::move(after)),
        begin_(std::move(begin)) {}

  // Timers refer to this object.
  throttle(const throttle&) = delete;
  throttle& operator=(const throttle&) = delete;

  void set_rate(double bytes_per_second) { bytes_per_second_ = bytes_per_second; }
  size_t waiting() const { return queue_.size(); }
  void add(message_queue::item next);

private:
  duration time_for(const packet& message) const;
  void pass_next();
  void watch();
  void tell_of_progress();

  double bytes_per_second_;
  duration tick_;
  timer after_;
  sink begin_;
  message_queue queue_;
  std::optional<envelope> passing_;
  bool is_passing_transfer_ = false;
  bool is_watching_ = false;
  bool has_been_idle_ = false; ///< Since the watch began.
};

} // namespace starling
