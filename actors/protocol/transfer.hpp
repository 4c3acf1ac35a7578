#pragma once

#include <deque>
#include <map>
#include <optional>

#include <starling/actors/protocol/liveness_timing.hpp>
#include <starling/actors/protocol/messages.hpp>

// The one way that anything travels which must arrive: models, gradients, copies, reports.
//
// The sender numbers a transfer, and keeps it until the receiver's `transfer_status` shows that it
// has arrived. Nothing is sent again on a timer, since a slow link would then drown in copies. The
// sender sends a small `transfer_probe` behind the transfer instead, and repeats only a transfer
// that the probe has overtaken. The link cuts a transfer into chunks, goes on with it after a
// broken connection, and tells the receiver of its `progress`.

namespace starling {

/// The transfers between this member and one other, in both directions.
class channel {
public:
  /// It numbers all that it sends from `last_number` on.
  explicit channel(liveness_timing timing, int64_t last_number = 0)
      : timing_(timing), transfers_(last_number), probes_(last_number), statuses_(last_number) {}

  int64_t last_number() const { return std::max({transfers_, probes_, statuses_}); }

  // -- Sending ------------------------------------------------------------------------------------

  /// Numbers a transfer, and keeps a copy.
  void post(packet& message);

  /// Whether a transfer of this type is under way.
  template <class Message>
  bool is_sending() const {
    return std::ranges::any_of(outgoing_.open, holds<Message>);
  }

  /// Gives up the transfers of this type that are under way.
  template <class Message>
  void abandon() {
    std::erase_if(outgoing_.open, holds<Message>);
    if constexpr (Message::type.how == delivery::in_order)
      outgoing_.backlog = 0;
  }

  template <class Message>
  void abandon(int lane) {
    std::erase_if(outgoing_.open, [&](const open_transfer& next) {
      return holds<Message>(next) && lane_of(next.message) == lane;
    });
  }

  /// How many `in_order` transfers the receiver has yet to use. A sender that keeps this low bounds
  /// the memory at both ends, and how far it can run ahead.
  int64_t unused() const;
  int64_t last_sent_in_order() const { return outgoing_.last_in_order; }

  /// Returns the transfers that the status shows to be lost, which are to be sent again.
  std::vector<packet> hear(const transfer_status& status);

  /// Probes sooner than the next tick would. Call it at a steady pace: it probes ever more seldom
  /// while nothing arrives.
  void nudge();

  // -- Receiving ----------------------------------------------------------------------------------

  enum class arrival : uint8_t { fresh, repeat, out_of_order };

  arrival receive(const packet& message);
  void hear(const transfer_probe& probe);
  void note_progress();

  int64_t last_received_in_order() const { return incoming_.last_in_order; }

  /// For a receiver that keeps `in_order` transfers for later: how many it keeps.
  int64_t backlog() const { return incoming_.backlog; }
  void set_backlog(int64_t count) { incoming_.backlog = count; }

  /// Makes a status due now, where it would otherwise wait for the next tick.
  void acknowledge() { is_status_due_ = true; }

  // -- Both ---------------------------------------------------------------------------------------

  void tick();

  // Each returns a message if one is due, and then no more.
  std::optional<transfer_status> take_status();
  std::optional<transfer_probe> take_probe();

  /// Whether bytes of a transfer have crossed in the last few ticks, in either direction.
  bool is_moving() const { return moving_ticks_ > 0; }

  /// Whether a transfer has made no progress for too long, in either direction.
  bool is_stalled() const;

  /// For when the other member has restarted, or has forgotten what it was sent.
  void forget_outgoing() { outgoing_ = {}; }
  void forget_incoming() { incoming_ = {}; }

private:
  struct open_transfer {
    packet message;
    int64_t probes_before = 0; ///< The answers to those probes say nothing of this transfer.
    int64_t ticks = 0;
    int64_t attempts = 1;
  };

  struct outgoing {
    std::deque<open_transfer> open; ///< Not known to have arrived. The oldest is first.
    int64_t last_in_order = 0;
    int64_t backlog = 0; ///< These two are from the last status.
    bool is_stalled = false;
    int64_t unanswered_ticks = 0;
    int64_t nudges = 0;
  };

  struct incoming {
    std::map<std::pair<size_t, int64_t>, int64_t> newest; ///< By type and lane.
    int64_t last_in_order = 0;
    int64_t in_order_count = 0;
    int64_t backlog = 0;
    int64_t acknowledged_count = 0; ///< How many had been used at the last status.
    int64_t probe = 0;
    int64_t status_serial = 0;
    bool is_arriving = false;
    bool is_awaiting = false; ///< In this tick, the sender has told of a transfer that is not here.
    int64_t awaiting_ticks = 0;
    int64_t attempts = 0; ///< As in the last status.
    int64_t ticks_since_probe = 0;
  };

  template <class Message>
  static bool holds(const open_transfer& next) {
    return std::holds_alternative<Message>(next.message);
  }

  bool has_arrived(const transfer_status& status) const;
  bool is_incoming_stalled() const;
  void hear_receiver(const transfer_status& status);

  liveness_timing timing_;
  outgoing outgoing_;
  incoming incoming_;
  // These three only ever rise, so that no old message can pass for a new one.
  int64_t transfers_;
  int64_t probes_;
  int64_t statuses_;
  int moving_ticks_ = 0;
  bool has_news_ = false; ///< For the status of the next tick.
  bool is_status_due_ = false;
  bool is_probe_due_ = false;
};

} // namespace starling
