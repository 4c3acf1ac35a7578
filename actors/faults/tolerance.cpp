#include <fmt/format.h>

#include <starling/actors/faults/tolerance.hpp>
#include <starling/actors/liveness/roster.hpp>

namespace starling {
namespace {

/// With more loss than this, heartbeats no longer get through within a timeout reliably.
constexpr double loss_max = 0.35;

/// A time in which some actors take no part in the run.
struct outage {
  std::set<member> of;
  std::optional<duration> lasts;
  bool is_from_start = false;
};

/// The workers on the other side of a partition from the server.
std::set<member> cut_off_by(const fault& partition, int workers) {
  const bool server_side = partition.targets.contains(member::server(0));
  std::set<member> cut_off;
  for (int rank = 0; rank < workers; ++rank)
    if (partition.targets.contains(member::worker(rank)) != server_side)
      cut_off.insert(member::worker(rank));
  return cut_off;
}

/// The share of messages that are dropped on the worst link, if all drops strike at once.
double worst_loss(const fault_plan& faults, int workers) {
  double worst = 0;
  for (int rank = 0; rank < workers; ++rank) {
    double delivered = 1;
    for (const auto& next : faults)
      if (next.kind == fault_kind::drop &&
          (next.targets.contains(member::server(0)) || next.targets.contains(member::worker(rank))))
        delivered *= 1 - next.probability;
    worst = std::max(worst, 1 - delivered);
  }
  return worst;
}

std::vector<outage> outages_of(const fault_plan& faults, int workers) {
  const double loss = worst_loss(faults, workers);
  std::vector<outage> outages;
  for (const auto& next : faults) {
    outage gap{.of = next.targets, .lasts = next.lasts, .is_from_start = next.is_from_start()};
    if (next.kind == fault_kind::partition)
      gap.of = cut_off_by(next, workers);
    else if (next.kind == fault_kind::delay)
      gap.lasts = 2 * next.delay; // A question and its answer.
    else if (next.kind != fault_kind::crash && next.kind != fault_kind::freeze &&
             (next.kind != fault_kind::drop || loss <= loss_max))
      continue;
    outages.push_back(std::move(gap));
  }
  return outages;
}

} // namespace

std::optional<std::string> why_not_tolerated(const fault_plan& faults,
                                             const config::cluster& cluster) {
  const int workers = cluster.workers();
  const auto outages = outages_of(faults, workers);
  // Outages may follow one another, and each takes up to a timeout to get over.
  duration in_a_row{};
  for (const auto& gap : outages)
    in_a_row += gap.lasts
                    ? std::min(*gap.lasts, cluster.network.join_timeout) + cluster.network.timeout
                    : duration{};
  const bool are_awaited = in_a_row < cluster.network.join_timeout;
  const auto* patience =
      are_awaited ? "" : " (outages that add up to network.join_timeout count as lasting)";
  // A server that restarts gathers its workers afresh.
  const bool gathers_again = std::ranges::any_of(faults, [](const fault& next) {
    return next.kind == fault_kind::crash && next.targets.contains(member::server(0));
  });
  std::set<member> lost;
  std::set<member> lost_before_start;
  for (const auto& gap : outages) {
    if (gap.lasts && are_awaited)
      continue;
    lost.insert(gap.of.begin(), gap.of.end());
    if (gap.is_from_start || gathers_again)
      lost_before_start.insert(gap.of.begin(), gap.of.end());
  }
  if (lost.contains(member::server(0)))
    return fmt::format(
        "the only server may be lost for good{}; give its fault a shorter `duration` or "
        "`probability`",
        patience);
  const roster seats(workers, cluster.protocol.min_workers, pace::of(cluster.network));
  for (const bool started : {true, false}) {
    const auto left = workers - std::ssize(started ? lost : lost_before_start);
    if (left < seats.needed(started))
      return fmt::format(
          "{} of {} workers may be left{}, and it takes {} to {}; fault fewer, or change "
          "protocol.min_workers",
          left, workers, patience, seats.needed(started), started ? "go on" : "start");
  }
  return std::nullopt;
}

} // namespace starling
