#pragma once

#include <limits>
#include <map>

#include <starling/actors/faults/fault.hpp>
#include <starling/actors/protocol/messages.hpp>
#include <starling/kernels/random.hpp>

namespace starling {

/// The faults that one actor is under, and what they come to together.
class active_faults {
public:
  using fault_ptr = std::shared_ptr<const fault>;

  static constexpr double unlimited = std::numeric_limits<double>::infinity();

  active_faults(member self, random_stream draws) : self_(self), draws_(draws) {}

  void begin(const fault_ptr& next, duration now);
  /// Returns whether it was active.
  bool end(const fault_ptr& over) { return std::erase(active_, over) > 0; }
  void end_all(fault_kind kind);

  bool has(fault_kind kind) const;
  /// Of several attacks at once, the one that began last is carried out. Null if there is none.
  fault_ptr attack() const;
  double bytes_per_second() const;
  /// How many times as long a step takes.
  double slowdown() const;
  duration delay_of(const envelope& head) const;
  /// How many copies of a message arrive: 0, 1 or 2.
  int draw_copies(const envelope& head);

  /// As much of the pause as passes before the member is no longer slow.
  duration while_slow(duration pause, duration now) const;

private:
  /// A fault touches all that its targets send, and what they receive from others. So a message
  /// between two targets meets it once.
  bool touches(const fault& active, const envelope& head) const {
    return head.from == self_ || !active.targets.contains(head.from);
  }

  member self_;
  random_stream draws_;
  std::vector<fault_ptr> active_;
  std::map<fault_kind, duration> over_at_;
};

} // namespace starling
