#pragma once

#include <starling/actors/faults/fault.hpp>

namespace starling {

/// The faults that target one actor, in the order in which they begin.
struct fault_schedule {
  std::vector<std::shared_ptr<const fault>> from_start;
  std::vector<std::shared_ptr<const fault>> by_time;
  std::vector<std::shared_ptr<const fault>> by_step;
  std::map<fault_kind, int> counts;
};

/// The schedule of every actor. Actors with the same faults share one schedule, so that memory does
/// not grow with the number of faults times the number of actors.
class fault_schedules {
public:
  explicit fault_schedules(const fault_plan& faults);

  const std::shared_ptr<const fault_schedule>& of(member who) const {
    return std::prev(from_.upper_bound(who))->second;
  }

private:
  /// Each schedule holds from its actor up to the next one in the map.
  std::map<member, std::shared_ptr<const fault_schedule>> from_;
};

} // namespace starling
