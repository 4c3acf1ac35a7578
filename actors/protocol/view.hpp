#pragma once

#include <map>
#include <optional>

#include <starling/config/member.hpp>

namespace starling {

enum class presence : uint8_t { absent, live, lost, left, finished };

std::string_view name_of(presence state);

/// Who is in the run, as one member sees it: an epoch, and the members whose comings and goings
/// matter to that member. The cluster file gives the first view.
class view {
public:
  struct entry {
    presence state = presence::absent;
    bool has_departed = false; ///< It has said goodbye, so only a restart brings it back.
    bool is_expected = false;  ///< Even while it is absent, silence makes it lost.
  };

  explicit view(member self) : self_(self) {}

  /// Adds a member as absent, unless it is there already. This member itself is always live.
  void add(member who);
  /// Adds the ranks from 0 to `count` − 1.
  void add_all(role kind, int count);

  void remove(member who);
  void set(member who, presence state);
  /// The same, for a member that has said goodbye.
  void depart(member who, presence state);
  void expect(member who) { entries_.at(who).is_expected = true; }

  /// The primary of epoch e is server e mod n. Without backups, the epoch stays 0.
  int64_t epoch() const { return epoch_; }
  void enter_epoch(int64_t epoch) { epoch_ = epoch; }
  member primary_of(int64_t epoch) const;
  member primary() const { return primary_of(epoch_); }

  const std::map<member, entry>& entries() const { return entries_; }
  bool contains(member who) const { return entries_.contains(who); }
  /// A member that is not in the view is absent.
  entry entry_of(member who) const;
  presence state(member who) const { return entry_of(who).state; }
  bool is_live(member who) const { return state(who) == presence::live; }

  int size(role kind) const;
  int count(role kind, presence state) const { return counts_.at(index(kind)).at(index(state)); }
  int live(role kind) const { return count(kind, presence::live); }

  // These two leave out this member itself.
  std::vector<member> others(role kind) const;
  std::vector<member> live_others(role kind) const;

  /// The names of those that are not live, as a phrase.
  std::string missing(role kind) const;

  /// By rank, at the end of a run. Whoever has not said goodbye by then counts as lost.
  std::map<int, presence> final_states(role kind) const;

private:
  static size_t index(auto value) { return static_cast<size_t>(value); }

  member self_;
  int64_t epoch_ = 0;
  std::map<member, entry> entries_;
  std::array<std::array<int, 5>, 3> counts_{}; ///< By role and presence.
};

/// How many workers must be live for a run to start or to go on.
struct worker_quorum {
  int workers = 1; ///< That the run starts with, unless `min_workers` is given.
  std::optional<int64_t> min_workers;
  int floor = 1; ///< The aggregation rule cannot work with fewer.

  int to_start() const { return std::max(floor, static_cast<int>(min_workers.value_or(workers))); }

  /// Workers that have `left` on purpose lower the number.
  int to_go_on(int left = 0) const {
    return std::max(floor, static_cast<int>(min_workers.value_or(1)) - left);
  }
};

} // namespace starling
