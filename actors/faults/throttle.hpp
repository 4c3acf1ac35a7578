#pragma once

#include <functional>

#include <starling/actors/protocol/message_queue.hpp>
#include <starling/actors/protocol/serialization.hpp>

namespace starling {

/// Calls a function after some time, on the caller's clock.
using timer = std::function<void(duration, std::function<void()>)>;

/// One direction of a link of limited bandwidth, which its messages share. It queues them as the
/// wire does, and lets the same ones overtake.
class throttle {
public:
  /// Called when a message begins to pass, with how long that takes.
  using sink = std::function<void(message_queue::item, duration)>;

  throttle(double bytes_per_second, timer after, sink begin)
      : bytes_per_second_(bytes_per_second), after_(std::move(after)), begin_(std::move(begin)) {}

  // Timers refer to this object.
  throttle(const throttle&) = delete;
  throttle& operator=(const throttle&) = delete;

  void set_rate(double bytes_per_second) { bytes_per_second_ = bytes_per_second; }
  size_t waiting() const { return queue_.size(); }

  void add(message_queue::item next) {
    if (overtakes(next.message)) {
      const auto takes = time_for(next.message);
      begin_(std::move(next), takes);
      return;
    }
    queue_.add(std::move(next));
    if (!is_busy_)
      pass_next();
  }

private:
  duration time_for(const packet& message) const {
    const std::chrono::duration<double> exact(static_cast<double>(encoded_size(message)) /
                                              bytes_per_second_);
    return std::chrono::ceil<duration>(exact);
  }

  void pass_next() {
    auto next = queue_.take();
    is_busy_ = next.has_value();
    if (!next)
      return;
    const auto takes = time_for(next->message);
    begin_(std::move(*next), takes);
    after_(takes, [this] { pass_next(); });
  }

  double bytes_per_second_;
  timer after_;
  sink begin_;
  message_queue queue_;
  bool is_busy_ = false;
};

} // namespace starling
