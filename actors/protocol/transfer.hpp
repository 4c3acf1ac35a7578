#pragma once

#include <deque>
#include <optional>
#include <vector>

#include <starling/actors/protocol/gossip_messages.hpp>

namespace starling::gossip {

/// The transfers between two incarnations of two peers, seen from one end. Whatever the link loses,
/// repeats or reorders, each is taken once and in order. The sender keeps it until then, and has
/// only a few open, which bounds the memory at both ends and how far it can run ahead.
class channel {
public:
  // -- Sending ------------------------------------------------------------------------------------

  int64_t open() const { return std::ssize(open_); }
  int64_t last_sent() const { return last_sent_; }

  /// Numbers and keeps it, and returns it to be sent.
  transfer post(transfer next);

  /// Returns the transfers that the answer shows to have been lost, to be sent again.
  std::vector<transfer> hear(const transfer_ack& news);

  /// Gives up all that are open.
  void abandon() { open_.clear(); }

  /// Call it at a steady pace. It asks after open transfers, ever more seldom while none is taken.
  void nudge();

  // -- Receiving ----------------------------------------------------------------------------------

  /// Returns false for a repeat.
  bool receive(transfer arrival);

  int64_t last_received() const { return received_; }
  const std::deque<transfer>& inbox() const { return inbox_; }
  transfer take(const std::deque<transfer>::const_iterator& which);

  /// If there is anything to say since the last call.
  std::optional<transfer_ack> take_ack();

private:
  struct open_transfer {
    transfer message;
    int64_t questions_before = 0; ///< An answer to one of those says nothing of it.
  };

  std::deque<open_transfer> open_;
  int64_t last_sent_ = 0;
  int64_t arrived_ = 0;
  int64_t questions_ = 0;
  int64_t nudges_ = 0;

  std::deque<transfer> inbox_;
  int64_t received_ = 0;
  int64_t questions_heard_ = 0;
  bool has_news_ = false;
};

/// Whether something that has gone unanswered for so many nudges is to be asked after now.
constexpr bool is_reminder_due(int64_t nudges) {
  return nudges > 1 && (nudges % 16 == 0 || (nudges & (nudges - 1)) == 0);
}

} // namespace starling::gossip
