#pragma once

#include <functional>

#include <starling/actors/protocol/message_queue.hpp>

namespace starling {

/// One direction of a link of limited bandwidth. It does as the wire does. Its connections share it
/// equally. Each queues its messages, lets the urgent ones overtake, and tells of the `progress` of
/// the rest.
class throttle {
public:
  using item = message_queue::item;

  struct surroundings {
    duration tick;
    std::function<duration()> now;
    std::function<void(duration, std::function<void()>)> after;
    std::function<void(item&)> begin; ///< A message's first byte passes…
    std::function<void(item)> end;    ///< …and its last.
  };

  throttle(double bytes_per_second, surroundings around)
      : bytes_per_second_(bytes_per_second), around_(std::move(around)) {}

  // Timers refer to this object.
  throttle(const throttle&) = delete;
  throttle& operator=(const throttle&) = delete;

  void set_rate(double bytes_per_second);
  size_t waiting() const { return waiting_; }

  /// Any one member at its far end stands for a connection.
  void add(member connection, item next);

private:
  struct flow {
    item passing;
    message_queue queue;
  };

  void catch_up();
  void begin(member connection, item next);
  void pass_at_once(item next, duration takes);
  void await_next_end();
  void end_next();
  void watch();
  void tell_of_progress();

  double bytes_per_second_;
  surroundings around_;
  std::map<member, flow> flows_; ///< Those that are busy.
  size_t waiting_ = 0;
  /// The bytes that each busy connection has been given since the link was last idle, as of a time,
  /// and how far that must come for each one's message to have passed.
  double served_ = 0;
  duration served_at_{};
  std::multimap<double, member> ends_;
  int64_t timers_set_ = 0; ///< Only the last counts.
  bool is_watching_ = false;
  bool has_been_idle_ = false; ///< Since the watch began.
};

} // namespace starling
