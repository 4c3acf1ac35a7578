#include <algorithm>

#include <starling/actors/faults/fault_schedule.hpp>

namespace starling {
namespace {

fault_schedule schedule_for(member who, const std::vector<std::shared_ptr<const fault>>& faults) {
  fault_schedule own;
  for (const auto& next : faults) {
    if (!next->targets.contains(who))
      continue;
    ++own.counts[next->kind];
    if (next->is_from_start())
      own.from_start.push_back(next);
    else
      (next->at ? own.by_time : own.by_step).push_back(next);
  }
  std::ranges::stable_sort(own.by_time, {}, &fault::at);
  std::ranges::stable_sort(own.by_step, {}, &fault::at_step);
  return own;
}

} // namespace

fault_schedules::fault_schedules(const fault_plan& faults) {
  std::vector<std::shared_ptr<const fault>> shared;
  // The faults that begin or cease to apply at each actor, going up the ranks.
  std::map<member, std::vector<size_t>> changes{{member::server(0), {}}};
  for (const auto& next : faults) {
    for (const auto& [first, end] : next.targets.ranges())
      for (const int rank : {first.rank, end})
        changes[{.kind = first.kind, .rank = rank}].push_back(shared.size());
    shared.push_back(std::make_shared<fault>(next));
  }
  std::string applies(faults.size(), 'n');
  std::map<std::string, std::shared_ptr<const fault_schedule>> known;
  for (const auto& [who, changed] : changes) {
    for (const size_t index : changed)
      applies[index] = applies[index] == 'n' ? 'y' : 'n';
    auto& schedule = known[applies];
    if (!schedule)
      schedule = std::make_shared<fault_schedule>(schedule_for(who, shared));
    from_.emplace(who, schedule);
  }
}

} // namespace starling
