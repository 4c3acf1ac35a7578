#include <algorithm>

#include <starling/actors/faults/active_faults.hpp>

namespace starling {

void active_faults::begin(const fault_ptr& next, duration now) {
  active_.push_back(next);
  auto& over_at = over_at_[next->kind];
  over_at = std::max(over_at, next->lasts ? now + *next->lasts : duration::max());
}

void active_faults::end_all(fault_kind kind) {
  std::erase_if(active_, [&](const fault_ptr& next) { return next->kind == kind; });
}

bool active_faults::has(fault_kind kind) const {
  return std::ranges::count(active_, kind, &fault::kind) > 0;
}

active_faults::fault_ptr active_faults::attack() const {
  const auto newest =
      std::ranges::find(active_.rbegin(), active_.rend(), fault_kind::attack, &fault::kind);
  return newest == active_.rend() ? nullptr : *newest;
}

double active_faults::bytes_per_second() const {
  double rate = unlimited;
  for (const auto& next : active_)
    if (next->kind == fault_kind::bandwidth)
      rate = std::min(rate, next->bytes_per_second);
  return rate;
}

double active_faults::slowdown() const {
  double factor = 1;
  for (const auto& next : active_)
    factor = std::min(factor * next->factor, 1e6);
  return factor;
}

duration active_faults::delay_of(const envelope& head) const {
  duration total{};
  for (const auto& next : active_)
    total += touches(*next, head) ? next->delay : duration{};
  return total;
}

int active_faults::draw_copies(const envelope& head) {
  int copies = 1;
  for (const auto& next : active_) {
    if (next->kind == fault_kind::partition &&
        next->targets.contains(head.from) != next->targets.contains(head.to))
      return 0;
    if (next->probability == 0 || !touches(*next, head) || draws_.uniform() >= next->probability)
      continue;
    if (next->kind == fault_kind::drop)
      return 0;
    copies = 2;
  }
  return copies;
}

duration active_faults::while_slow(duration pause, duration now) const {
  const auto over_at = over_at_.find(fault_kind::slow);
  return over_at == over_at_.end() ? duration{}
                                   : std::clamp(over_at->second - now, duration{}, pause);
}

} // namespace starling
