#pragma once

#include <map>
#include <set>

#include <starling/config/member.hpp>

namespace starling {

/// A set of actors, stored as ranges of ranks. A fault that targets thousands of workers thus costs
/// no more than a fault that targets one.
class member_set {
public:
  void insert(role kind, config::rank_range ranks);
  void insert(const member_set& others);

  bool contains(member who) const;
  bool empty() const { return ends_.empty(); }
  size_t size() const;
  member_set without(const member_set& others) const;

  /// The first actor of each range, and the rank after its last. No two ranges touch.
  const std::map<member, int>& ranges() const { return ends_; }
  std::set<member> members() const;

  bool operator==(const member_set&) const = default;

private:
  std::map<member, int> ends_;
};

int count_of(role kind, const member_set& members);

} // namespace starling
