#include <cmath>

#include <fmt/format.h>

#include <starling/actors/faults/tolerance.hpp>
#include <starling/actors/protocol/liveness_timing.hpp>
#include <starling/actors/protocol/view.hpp>

namespace starling {
namespace {

/// With more loss than this, heartbeats no longer get through within a timeout reliably.
constexpr double loss_max = 0.35;

/// A time in which some actors take no part in the run.
struct outage {
  member_set of;
  std::optional<duration> lasts;
  bool is_from_start = false;
};

/// Those on the other side of a partition from `server`.
member_set cut_off_by(const fault& partition, member server, const config::cluster& cluster) {
  return partition.targets.contains(server) ? everyone_in(cluster).without(partition.targets)
                                            : partition.targets;
}

/// The share of messages that are dropped on the worst link, if all drops strike at once.
double worst_loss(const fault_plan& faults, member server, const config::cluster& cluster) {
  std::map<int, double> changes; // In the logarithm of the share delivered, going up the ranks.
  for (const auto& next : faults) {
    if (next.kind != fault_kind::drop)
      continue;
    const bool strikes_all =
        next.targets.contains(server) ||
        (cluster.replication.byzantine > 0 && count_of(role::server, next.targets) > 0);
    const auto struck = strikes_all ? everyone_in(cluster) : next.targets;
    const double change = std::log(std::max(1 - next.probability, 1e-9));
    for (const auto& [first, end] : struck.ranges()) {
      if (first.kind == role::worker) {
        changes[first.rank] += change;
        changes[end] -= change;
      }
    }
  }
  double worst = 0;
  for (double delivered = 0; const auto& [rank, change] : changes)
    worst = std::min(worst, delivered += change);
  return 1 - std::exp(worst) - 1e-9; // Rounding must not lift a loss of just `loss_max` over it.
}

std::vector<outage> outages_of(const fault_plan& faults, member server,
                               const config::cluster& cluster) {
  const double loss = worst_loss(faults, server, cluster);
  std::vector<outage> outages;
  for (const auto& next : faults) {
    outage gap{.of = next.targets,
               .lasts = next.lasts,
               .is_from_start = next.is_from_start() && next.kind != fault_kind::attack};
    if (next.kind == fault_kind::partition)
      gap.of = cut_off_by(next, server, cluster);
    else if (next.kind == fault_kind::delay)
      gap.lasts = 2 * next.delay; // A question and its answer.
    else if (next.kind != fault_kind::crash && next.kind != fault_kind::freeze &&
             (next.kind != fault_kind::attack || !next.lie.is_silent()) &&
             (next.kind != fault_kind::drop || loss <= loss_max))
      continue;
    outages.push_back(std::move(gap));
  }
  return outages;
}

/// For those that the run cannot do without, however many workers are left.
std::optional<std::string> why_too_many_astray(member server, const member_set& lost,
                                               const fault_plan& faults,
                                               const config::cluster& cluster,
                                               const robust_aggregation& aggregation,
                                               const char* patience) {
  if (lost.contains(server))
    return fmt::format(
        "{} server may be lost for good{}; give its fault a shorter `duration` or "
        "`probability`",
        cluster.servers() > 1 ? "every" : "the only", patience);
  auto astray = targets_of(fault_kind::attack, faults);
  astray.insert(lost);
  if (const int lying = cluster.replication.byzantine;
      lying > 0 && count_of(role::server, astray) > lying)
    return fmt::format(
        "{} servers may lie or be lost{}, but replication.byzantine is {}; fault fewer, or raise "
        "it",
        count_of(role::server, astray), patience, lying);
  if (const auto pivot = aggregation.rule().pivot();
      pivot && astray.contains(member::worker(*pivot)))
    return fmt::format(
        "worker-{} may lie or be lost, and the rule trusts it; change aggregation.pivot", *pivot);
  return std::nullopt;
}

/// Why `server` may be left without the votes to be the primary: see server/election.hpp.
std::optional<std::string> why_outvoted(member server, const member_set& lost,
                                        const std::vector<outage>& outages,
                                        const fault_plan& faults, const config::cluster& cluster) {
  if (cluster.servers() == 1 || cluster.replication.byzantine > 0)
    return std::nullopt;
  duration one_way{};
  for (const auto& spec : cluster.nodes)
    one_way = std::max(one_way, spec.machine.latency);
  constexpr double vote_bytes = 2 * 200; // It crosses the links of both ends.
  for (const auto& next : faults) {
    if (next.kind == fault_kind::delay && !next.lasts)
      one_way += next.delay;
    else if (next.kind == fault_kind::bandwidth && !next.lasts)
      one_way += std::chrono::ceil<duration>(
          std::chrono::duration<double>(vote_bytes / next.bytes_per_second));
  }
  if (const auto timing = liveness_timing::of(cluster.network);
      2 * one_way >= timing.timeout - 2 * timing.tick)
    return "a vote for the primary may take longer than network.timeout to come back; raise it";
  member_set unsteady; // The primary may strike these off.
  for (const auto& gap : outages)
    unsteady.insert(gap.of);
  const bool lacks_workers =
      count_of(role::worker, lost) > 0 && 2 * count_of(role::worker, unsteady) >= cluster.workers();
  if (count_of(role::server, lost) > 0 && (lacks_workers || unsteady.contains(server)))
    return "a server may be lost for good while half of the workers or the other servers are away, "
           "so that none has the votes to go on; fault fewer";
  return std::nullopt;
}

/// Why `server` may not be able to see the run through.
std::optional<std::string> why_not_through(member server, const fault_plan& faults,
                                           const config::cluster& cluster,
                                           const robust_aggregation& aggregation) {
  const int workers = cluster.workers();
  const auto outages = outages_of(faults, server, cluster);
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
    return count_of(role::server, next.targets) > 0 &&
           (next.kind == fault_kind::crash || cluster.servers() > 1);
  });
  member_set lost;
  member_set lost_before_start;
  for (const auto& gap : outages) {
    if (gap.lasts && are_awaited)
      continue;
    lost.insert(gap.of);
    if (gap.is_from_start || gathers_again)
      lost_before_start.insert(gap.of);
  }
  if (auto reason = why_too_many_astray(server, lost, faults, cluster, aggregation, patience))
    return reason;
  const worker_quorum quorum{workers, cluster.protocol.min_workers, aggregation.rows_needed()};
  for (const bool started : {true, false}) {
    const int left = workers - count_of(role::worker, started ? lost : lost_before_start);
    const int needed = started ? quorum.to_go_on() : quorum.to_start();
    if (left < needed)
      return fmt::format(
          "{} of {} workers may be left{}, and it takes {} to {}; fault fewer, or change "
          "protocol.min_workers",
          left, workers, patience, needed, started ? "go on" : "start");
  }
  return why_outvoted(server, lost, outages, faults, cluster);
}

/// A liar could only pretend to be busy, so where there may be any a step has a time limit.
bool may_outlast_step_limit(const fault_plan& faults, const config::cluster& cluster) {
  auto longest = std::chrono::duration<double>::zero();
  for (const auto& spec : cluster.nodes)
    longest = std::max<decltype(longest)>(longest, spec.machine.step_time);
  for (const auto& next : faults)
    longest *= next.kind == fault_kind::slow ? next.factor : 1;
  return longest * cluster.worker.local_steps >= cluster.network.join_timeout;
}

std::optional<std::string> why_peers_may_fail(const fault_plan& faults,
                                              const config::cluster& cluster,
                                              const robust_aggregation& aggregation) {
  using enum config::gossip_kind;
  const auto algorithm = cluster.protocol.algorithm;
  auto astray = targets_of(fault_kind::attack, faults);
  if (!astray.empty() && algorithm != clipped_gossip && algorithm != learn)
    return R"(peers attack, and this algorithm trusts them; use "clipped_gossip" or "learn")";
  if (std::ssize(astray) > aggregation.faulty() && algorithm == learn)
    return fmt::format("{} of the peers attack, but aggregation.byzantine is {}; raise it",
                       astray.size(), aggregation.faulty());
  for (const auto& next : faults) {
    const bool stops = next.kind == fault_kind::crash || next.kind == fault_kind::freeze;
    const bool cuts = next.kind == fault_kind::partition ||
                      (next.kind == fault_kind::drop && next.probability > loss_max);
    if ((stops || cuts) && !next.lasts && next.is_from_start())
      return "some peers never meet their neighbours, who wait network.join_timeout for them and "
             "fail if they have no other; give that fault an `at`";
    if (!next.lasts && (stops || (cuts && algorithm == learn)))
      astray.insert(next.targets);
  }
  if (const auto left = cluster.peers() - std::ssize(astray); left < aggregation.rows_needed())
    return fmt::format("{} of {} peers may be left, and it takes {}; fault fewer", left,
                       cluster.peers(), aggregation.rows_needed());
  auto unsteady = targets_of(fault_kind::crash, faults);
  unsteady.insert(astray);
  if (!astray.empty() && std::ssize(unsteady) == cluster.peers())
    return "every peer that is left restarts, and may then wait in vain for its neighbours; fault "
           "fewer";
  return std::nullopt;
}

} // namespace

std::optional<std::string> why_not_tolerated(const fault_plan& faults,
                                             const config::cluster& cluster,
                                             const robust_aggregation& aggregation) {
  if (cluster.is_gossip())
    return why_peers_may_fail(faults, cluster, aggregation);
  const auto attackers = targets_of(fault_kind::attack, faults);
  for (const auto& [kind, allowed] : {std::pair{role::worker, aggregation.faulty()},
                                      {role::server, cluster.replication.byzantine}})
    if (count_of(kind, attackers) > allowed)
      return fmt::format("{} of the {} attack, but {}.byzantine is {}; raise it",
                         count_of(kind, attackers), kind == role::worker ? "workers" : "servers",
                         kind == role::worker ? "aggregation" : "replication", allowed);
  if ((aggregation.is_on() || cluster.replication.byzantine > 0) &&
      may_outlast_step_limit(faults, cluster))
    return "a slowed step may outlast network.join_timeout, which limits a step where some may "
           "lie; raise it";
  std::optional<std::string> reason;
  for (int rank = 0; rank < cluster.servers(); ++rank)
    if (reason = why_not_through(member::server(rank), faults, cluster, aggregation); !reason)
      break;
  return reason;
}

} // namespace starling
