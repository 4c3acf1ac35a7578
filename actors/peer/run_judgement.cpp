#include <starling/actors/peer/run_judgement.hpp>

namespace starling::gossip {
namespace {

constexpr auto never_mixed =
    "the peers never mixed: no model reached a neighbour in time, so each peer trained alone; "
    "check that the peers can reach each other, and that the run lasts longer than it takes to "
    "send "
    "a model";

bool have_never_mixed(const std::map<int, peer_report>& reports, int peers, int64_t steps) {
  // Under `adpsgd`, a healthy peer can take a few steps before its first exchange.
  constexpr int64_t few_steps = 32;
  int with_time_to_mix = 0;
  bool had_trouble = std::ssize(reports) < peers;
  for (const auto& [rank, own] : reports) {
    if (own.counters.exchanges > 0 || own.had_gossip_off)
      return false;
    with_time_to_mix += own.counters.steps > few_steps ? 1 : 0;
    had_trouble |= own.counters.missed > 0;
  }
  return peers > 1 && (had_trouble || (steps > few_steps && with_time_to_mix > 1));
}

} // namespace

ending judge_run(const std::map<int, peer_report>& reports, int peers, const observer& host) {
  int64_t steps = 0;
  for (const auto& [rank, own] : reports)
    steps = std::max(steps, own.step);
  if (steps > 0 && have_never_mixed(reports, peers, steps))
    return {.status = run_status::failed, .reason = never_mixed};
  return host.judge_end(steps);
}

} // namespace starling::gossip
