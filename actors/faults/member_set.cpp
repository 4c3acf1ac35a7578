#include <algorithm>

#include <starling/actors/faults/member_set.hpp>

namespace starling {

void member_set::insert(role kind, config::rank_range ranks) {
  if (ranks.count <= 0)
    return;
  member first{.kind = kind, .rank = ranks.first};
  int end = ranks.end();
  for (auto next = ends_.upper_bound({.kind = kind, .rank = end}); next != ends_.begin();) {
    const auto touched = std::prev(next);
    if (touched->first.kind != kind || touched->second < first.rank)
      break;
    first = std::min(first, touched->first);
    end = std::max(end, touched->second);
    next = ends_.erase(touched);
  }
  ends_.emplace(first, end);
}

void member_set::insert(const member_set& others) {
  for (const auto& [first, end] : others.ends_)
    insert(first.kind, {.first = first.rank, .count = end - first.rank});
}

bool member_set::contains(member who) const {
  const auto after = ends_.upper_bound(who);
  if (after == ends_.begin())
    return false;
  const auto& [first, end] = *std::prev(after);
  return first.kind == who.kind && who.rank < end;
}

size_t member_set::size() const {
  size_t count = 0;
  for (const auto& [first, end] : ends_)
    count += static_cast<size_t>(end - first.rank);
  return count;
}

member_set member_set::without(const member_set& others) const {
  member_set rest;
  for (const auto& [first, end] : ends_) {
    int from = first.rank;
    auto gap = others.ends_.upper_bound(first);
    if (others.contains(first))
      from = std::prev(gap)->second;
    for (const member last{.kind = first.kind, .rank = end};
         gap != others.ends_.end() && gap->first < last; ++gap) {
      rest.insert(first.kind, {.first = from, .count = gap->first.rank - from});
      from = gap->second;
    }
    rest.insert(first.kind, {.first = from, .count = end - from});
  }
  return rest;
}

std::set<member> member_set::members() const {
  std::set<member> all;
  for (const auto& [first, end] : ends_)
    for (auto next = first; next.rank < end; ++next.rank)
      all.insert(all.end(), next);
  return all;
}

int count_of(role kind, const member_set& members) {
  int count = 0;
  for (const auto& [first, end] : members.ranges())
    count += first.kind == kind ? end - first.rank : 0;
  return count;
}

} // namespace starling
