#pragma once

#include <map>

#include <starling/actors/protocol/envelope.hpp>
#include <starling/actors/protocol/liveness_timing.hpp>

namespace starling {

/// Which incarnation of each other member is the current one, and how long it has been silent.
/// Servers, workers and peers all judge silence by this class.
class failure_detector {
public:
  /// What a message shows about its sender.
  enum class sign : uint8_t {
    alive,
    outdated,  ///< The message was delayed, and its sender has been replaced since.
    restarted, ///< The sender is another incarnation than the last one that was heard.
    /// The sender took a delayed message for a restart of this member, and has forgotten what this
    /// member had sent it.
    forgot_us,
  };

  failure_detector(uint64_t own_incarnation, liveness_timing timing)
      : own_incarnation_(own_incarnation), timing_(timing) {}

  sign hear(const envelope& head);
  /// Has that incarnation count as silent until it is heard. Returns whether it is the known one.
  bool note_disconnection(const envelope& last);
  bool is_disconnected(member who) const { return record_of(who).is_disconnected; }

  void tick();

  /// If the member comes back, it will see that it has been forgotten.
  void forget(member who);

  /// Counts a member's silence from now on.
  void expect(member who) { records_[who].silent_ticks = 0; }

  int64_t silent_ticks(member who) const { return record_of(who).silent_ticks; }
  bool is_silent(member who) const {
    return is_disconnected(who) || timing_.outlasts(silent_ticks(who), timing_.timeout);
  }

  /// 0 until the member is first heard.
  uint64_t incarnation_of(member who) const { return record_of(who).incarnation; }
  int64_t incarnations_met(member who) const { return record_of(who).receivers_met; }

private:
  struct record {
    uint64_t incarnation = 0;
    uint64_t replaced_incarnation = 0;
    int64_t receivers_met = 0; ///< As in this member's envelopes…
    int64_t their_count = 0;   ///< …and as in the other's.
    int64_t silent_ticks = 0;
    bool is_disconnected = false;
  };

  record record_of(member who) const;

  uint64_t own_incarnation_;
  liveness_timing timing_;
  std::map<member, record> records_;
  int64_t forgotten_count_ = 0; ///< The highest `receivers_met` that has been forgotten.
};

} // namespace starling
