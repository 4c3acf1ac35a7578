#pragma once

#include <algorithm>
#include <map>
#include <vector>

#include <starling/actors/protocol/communicator.hpp>

namespace starling {

/// Picks the members of an open run that have been gone for long enough to be forgotten. The last
/// few stay in the view, so that the status and the summary show them.
class former_members {
public:
  static constexpr size_t kept_max = 64;

  /// Call it on each tick. The ranks below `listed` are never forgotten.
  std::vector<member> take_overdue(const communicator& comm, role kind, int listed) {
    std::map<member, int64_t> since;
    std::vector<std::pair<int64_t, member>> gone;
    for (const auto who : comm.members().others(kind)) {
      if (who.rank < listed || comm.members().is_live(who))
        continue;
      const auto known = since_.find(who);
      gone.emplace_back(since[who] = known == since_.end() ? comm.age() : known->second, who);
    }
    since_ = std::move(since);
    std::ranges::sort(gone);
    // Within a timeout, one of its last messages may yet arrive, and would look like a newcomer's.
    std::vector<member> overdue;
    for (const auto& [age, who] : gone)
      if (gone.size() - overdue.size() > kept_max &&
          comm.timing().outlasts(comm.age() - age, comm.timing().timeout))
        overdue.push_back(who);
    return overdue;
  }

private:
  std::map<member, int64_t> since_; ///< This member's age when each was first found gone.
};

} // namespace starling
