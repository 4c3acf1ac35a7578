#pragma once

#include <starling/actors/protocol/liveness_timing.hpp>
#include <starling/actors/protocol/messages.hpp>

namespace starling {

/// Backs one server at a time as the primary. It turns to another only once that one has stood
/// down or restarted, or has been silent for `timeout`.
class voter {
public:
  /// A voter that restarts has forgotten whom it backed. One that `is_cautious` lets that promise
  /// run out before it makes another.
  voter(liveness_timing timing, bool is_cautious) : timing_(timing), is_bound_(is_cautious) {}

  /// Takes a heartbeat from a server. Returns whether that server should hear the vote at once.
  bool hear(const envelope& head, const candidacy& theirs) {
    const bool is_same_life = head.from == backed_ && head.incarnation == vote_.backs;
    if (is_same_life && theirs.sent_at < vote_.echo)
      return false;
    if (head.from == backed_ && !(is_same_life && theirs.is_standing))
      release();
    const auto before = std::tuple(vote_.backs, vote_.term, vote_.stamp);
    vote_.term = std::max(vote_.term, theirs.term);
    if (!theirs.is_standing || (is_bound_ && !is_same_life))
      return false;
    backed_ = head.from;
    is_bound_ = true;
    silent_ticks_ = 0;
    vote_ = {head.incarnation, theirs.sent_at, vote_.term, std::max(vote_.stamp, theirs.stamp)};
    return before != std::tuple(vote_.backs, vote_.term, vote_.stamp);
  }

  void note_farewell(const envelope& head) {
    if (head.incarnation == vote_.backs)
      release();
  }

  void tick() {
    if (timing_.outlasts(++silent_ticks_, timing_.timeout))
      release();
  }

  const vote& current() const { return vote_; }

private:
  void release() {
    backed_.reset();
    is_bound_ = false;
    vote_.backs = 0;
  }

  liveness_timing timing_;
  bool is_bound_;
  std::optional<member> backed_;
  int64_t silent_ticks_ = 0;
  vote vote_;
};

} // namespace starling
