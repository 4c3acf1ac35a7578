#include <algorithm>

#include <starling/actors/server/data_cursor.hpp>

namespace starling {

bool data_cursor::is_kept_for_another(int64_t position, int worker,
                                      const presence_test& is_present) const {
  const auto owner = static_cast<int>(position % examples_ % workers_);
  return takes_turns_ && examples_ >= workers_ && owner != worker &&
         position + workers_ > passed_ && free_.size() < lease_max && is_present(owner);
}

std::vector<int64_t> data_cursor::deal(int worker, int64_t count, int64_t examples,
                                       const presence_test& is_present) {
  examples_ = examples_ > 0 ? examples_ : examples;
  auto& lease = leases_[worker];
  std::vector<int64_t> dealt;
  for (auto next = free_.begin(); std::ssize(dealt) < count && lease.size() < lease_max;) {
    if (next == free_.end())
      next = free_.insert(free_.end(), next_++);
    if (is_kept_for_another(*next, worker, is_present)) {
      ++next;
    } else {
      dealt.push_back(*next);
      lease.insert(free_.extract(next++));
    }
  }
  return dealt;
}

bool data_cursor::may_use(int worker, std::span<const int64_t> positions) const {
  const auto lease = leases_.find(worker);
  return std::ranges::all_of(positions, [&](int64_t position) {
    return (lease != leases_.end() && lease->second.contains(position)) || free_.contains(position);
  });
}

void data_cursor::use(int worker, std::span<const int64_t> positions) {
  for (const int64_t position : positions)
    if (leases_[worker].erase(position) > 0 || free_.erase(position) > 0)
      highest_used_ = std::max(highest_used_, position);
}

void data_cursor::give_back(int worker, std::span<const int64_t> positions) {
  for (const int64_t position : positions)
    free_.insert(leases_[worker].extract(position));
}

void data_cursor::reclaim(int worker) {
  free_.merge(leases_[worker]);
  leases_.erase(worker);
}

std::vector<int> data_cursor::holders() const {
  std::vector<int> workers;
  workers.reserve(leases_.size());
  for (const auto& [worker, lease] : leases_)
    workers.push_back(worker);
  return workers;
}

data_cursor::mark data_cursor::save() const {
  mark saved{.examples = examples_, .next = next_, .unused = {free_.begin(), free_.end()}};
  for (const auto& [worker, lease] : leases_)
    saved.unused.insert(saved.unused.end(), lease.begin(), lease.end());
  return saved;
}

void data_cursor::restore(const mark& saved) {
  *this = {workers_, takes_turns_};
  examples_ = saved.examples;
  next_ = saved.next;
  free_.insert(saved.unused.begin(), saved.unused.end());
  free_.erase(free_.lower_bound(next_), free_.end());
}

} // namespace starling
