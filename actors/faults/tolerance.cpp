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

/// The workers on the other side of a partition from `server`.
std::set<member> cut_off_by(const fault& partition, member server, int workers) {
  const bool server_side = partition.targets.contains(server);
  std::set<member> cut_off;
  for (int rank = 0; rank < workers; ++rank)
    if (partition.targets.contains(member::worker(rank)) != server_side)
      cut_off.insert(member::worker(rank));
  return cut_off;
}

/// The share of messages that are dropped on the worst link, if all drops strike at once.
double worst_loss(const fault_plan& faults, member server, int workers) {
  double worst = 0;
  for (int rank = 0; rank < workers; ++rank) {
    double delivered = 1;
    for (const auto& next : faults)
      if (next.kind == fault_kind::drop &&
          (next.targets.contains(server) || next.targets.contains(member::worker(rank))))
        delivered *= 1 - next.probability;
    worst = std::max(worst, 1 - delivered);
  }
  return worst;
}

std::vector<outage> outages_of(const fault_plan& faults, member server, int workers) {
  const double loss = worst_loss(faults, server, workers);
  std::vector<outage> outages;
  for (const auto& next : faults) {
    outage gap{.of = next.targets, .lasts = next.lasts, .is_from_start = next.is_from_start()};
    if (next.kind == fault_kind::partition)
      gap.of = cut_off_by(next, server, workers);
    else if (next.kind == fault_kind::delay)
      gap.lasts = 2 * next.delay; // A question and its answer.
    else if (next.kind != fault_kind::crash && next.kind != fault_kind::freeze &&
             (next.kind != fault_kind::drop || loss <= loss_max))
      continue;
    outages.push_back(std::move(gap));
  }
  return outages;
}

/// Why `server` may not be able to see the run through.
std::optional<std::string> why_not_through(member server, const fault_plan& faults,
                                           const config::cluster& cluster) {
  const int workers = cluster.workers();
  const auto outages = outages_of(faults, server, workers);
  // Outages may follow one another, and each takes up to a timeout to get over.
  duration in_a_row{};
  for (const auto& gap : outages)
    in_a_row += gap.lasts
                    ? std::min(*gap.lasts, cluster.network.join_timeout) + cluster.network.timeout
                    : duration{};
  const bool are_awaited = in_a_row < cluster.network.join_timeout;
  const auto* patience =
      are_awaited ? "" : " (outages that add up to network.join_timeout count as lasting)";
  // A server that restarts gathers its workers afresh, as does one that takes over with no copy.
  const bool gathers_again = std::ranges::any_of(faults, [&](const fault& next) {
    return next.targets.begin()->kind == role::server &&
           (next.kind == fault_kind::crash || cluster.servers() > 1);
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
  if (lost.contains(server))
    return fmt::format(
        "{} server may be lost for good{}; give its fault a shorter `duration` or "
        "`probability`",
        cluster.servers() > 1 ? "every" : "the only", patience);
  const roster seats(workers, cluster.protocol.min_workers, pace::of(cluster.network));
  for (const bool started : {true, false}) {
    const auto left = workers - std::ranges::count(started ? lost : lost_before_start, role::worker,
                                                   &member::kind);
    if (left < seats.needed(started))
      return fmt::format(
          "{} of {} workers may be left{}, and it takes {} to {}; fault fewer, or change "
          "protocol.min_workers",
          left, workers, patience, seats.needed(started), started ? "go on" : "start");
  }
  return std::nullopt;
}

} // namespace

std::optional<std::string> why_not_tolerated(const fault_plan& faults,
                                             const config::cluster& cluster) {
  std::optional<std::string> reason;
  for (int rank = 0; rank < cluster.servers(); ++rank)
    if (reason = why_not_through(member::server(rank), faults, cluster); !reason)
      break;
  return reason;
}

} // namespace starling
