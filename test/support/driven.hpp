#pragma once

#include <starling/test/support/fixture.hpp>

namespace starling::test {

/// Drives one state machine by value, with no actor system. The test plays all the other members,
/// over links that lose nothing.
class driven {
public:
  /// Gives it its first tick.
  void start(const identity& own, std::unique_ptr<state_machine> machine) {
    own_ = own;
    machine_ = std::move(machine);
    pass({});
  }

  void local(input next) {
    auto [messages, assignments, wake_ups, result] = machine_->step(std::move(next), now_);
    for (auto& message : messages) {
      const auto& head = head_of(message);
      if (type_of(message).is_transfer())
        unacknowledged_[head.to].push_back(head.number);
      if (!type_of(message).name.starts_with("transfer_"))
        seen->sent.push_back(std::move(message));
    }
    std::ranges::move(assignments, back_inserter(seen->assignments));
    wake_ups_.insert(wake_ups.begin(), wake_ups.end());
    if (result)
      seen->result = std::move(result);
  }

  /// A message from that incarnation of a member, which first acknowledges all that it was sent.
  void hear(member from, uint64_t incarnation, packet message) {
    const envelope head{.from = from, .to = own_.self, .incarnation = incarnation};
    if (auto numbers = std::exchange(unacknowledged_[from], {}); !numbers.empty())
      local(transfer_status{.head = head, .serial = ++numbers_, .arrived = std::move(numbers)});
    head_of(message) = head;
    head_of(message).number = ++numbers_;
    local(std::move(message));
  }

  /// Lets time pass, with the ticks and the wake-ups that are due in it.
  void pass(duration time) {
    const auto end = now_ + time;
    while (true) {
      const bool is_tick = wake_ups_.empty() || next_tick_ <= *wake_ups_.begin();
      now_ = is_tick ? next_tick_ : *wake_ups_.begin();
      if (now_ > end)
        break;
      if (is_tick)
        next_tick_ += own_.timing.tick;
      else
        wake_ups_.erase(wake_ups_.begin());
      local(is_tick ? input(tick{}) : input(wake_up{}));
    }
    now_ = end;
  }

  std::shared_ptr<recorder> seen = std::make_shared<recorder>();

private:
  identity own_;
  std::unique_ptr<state_machine> machine_;
  duration now_{};
  duration next_tick_{};
  std::multiset<duration> wake_ups_;
  std::map<member, std::vector<int64_t>> unacknowledged_;
  int64_t numbers_ = 0;
};

} // namespace starling::test
