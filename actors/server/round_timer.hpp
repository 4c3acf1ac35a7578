#pragma once

#include <optional>
#include <utility>

#include <starling/config/forms.hpp>

namespace starling {

/// How long a server's round has been open: by the clock for its deadline, which may be shorter
/// than a tick, and in ticks for giving up on it.
class round_timer {
public:
  explicit round_timer(std::optional<duration> deadline) : deadline_(deadline) {}

  /// Notes which round is open. Returns the time of a wake-up, if one is needed. There is one at a
  /// time, since rounds may be a thousand times shorter than their deadline.
  std::optional<duration> watch(int64_t round, duration now) {
    if (std::exchange(round_, round) != round) {
      ticks_ = 0;
      restart_deadline(now);
    }
    if (due_at_ <= now || wake_up_at_ > now)
      return std::nullopt;
    return wake_up_at_ = due_at_;
  }

  /// After a pause. The ticks go on counting, since a liar can bring pauses about.
  void restart_deadline(duration now) {
    if (deadline_)
      due_at_ = now + *deadline_;
  }

  bool is_overdue(int64_t round, duration now) const {
    return round == round_ && due_at_ && now >= *due_at_;
  }

  /// Returns for how many ticks this round has been open with no transfer making progress.
  int64_t tick(bool is_progressing) { return ticks_ = is_progressing ? 0 : ticks_ + 1; }

private:
  std::optional<duration> deadline_;
  int64_t round_ = 0;
  std::optional<duration> due_at_;
  std::optional<duration> wake_up_at_;
  int64_t ticks_ = 0;
};

} // namespace starling
