#pragma once

#include <set>
#include <vector>

#include <starling/actors/algorithms/attacks/attack.hpp>
#include <starling/actors/faults/member_set.hpp>
#include <starling/actors/protocol/event.hpp>
#include <starling/config/cluster.hpp>

namespace starling {

/// One `[[fault]]` table.
struct fault {
  fault_kind kind = fault_kind::crash;
  std::string table; ///< Its path in the document.
  member_set targets;
  std::optional<duration> at; ///< After the target's first model. With neither, from its start.
  std::optional<int64_t> at_step;
  std::optional<duration> lasts;

  double factor = 1;
  double probability = 0;
  duration delay{};
  double bytes_per_second = 0;
  attack lie;
  std::optional<int64_t> claimed_version; ///< What an attacking worker says that it computed on.

  bool is_from_start() const { return !at && !at_step; }
};

using fault_plan = std::vector<fault>;

member_set everyone_in(const config::cluster& cluster);
member_set targets_of(fault_kind kind, const fault_plan& faults);
std::set<member> attackers_in(const fault_plan& faults);

fault_plan read_faults(config::document& file, const config::cluster& cluster);

} // namespace starling
