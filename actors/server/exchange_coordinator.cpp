#include <cmath>
#include <utility>

#include <fmt/format.h>

#include <starling/actors/server/exchange_coordinator.hpp>

namespace starling {

exchange_coordinator::exchange_coordinator(const references& to)
    : training_(to.training), comm_(to.comm), workers_(to.workers), own_(to.own), host_(to.host) {
  const uint64_t draw = comm_.incarnation() % (INT64_MAX / attempts_of_server);
  plan_.attempt = static_cast<int64_t>(draw) * attempts_of_server;
}

void exchange_coordinator::open_round() {
  if (std::exchange(round_, training_.round()) == training_.round())
    return;
  pushes_.clear();
  is_valid_ = is_closed_ = false;
  begin_round();
}

void exchange_coordinator::start_over() {
  round_ = 0;
  open_round();
}

void exchange_coordinator::note(const push& message, outcome result) {
  open_round();
  const auto worker = message.head.from;
  if (message.seq != round_ || !training_.is_seated(worker.rank) || result == outcome::duplicate)
    return;
  pushes_.insert_or_assign(worker, message);
  note_seated(worker);
}

std::vector<member> exchange_coordinator::reachable_servers() const {
  auto found = comm_.members().live_others(role::server);
  std::erase_if(found, [&](member server) { return unreachable_.contains(server); });
  found.insert(std::ranges::upper_bound(found, comm_.self()), comm_.self());
  return found;
}

void exchange_coordinator::begin_attempt(std::span<const double> shares) {
  ++plan_.attempt;
  plan_.round = round_;
  plan_.size = static_cast<int64_t>(training_.gradient_sizes().parameters);
  plan_.share_ends.clear();
  for (double end = 0; const double share : shares)
    plan_.share_ends.push_back(std::llround((end += share) * fragment_layout::share_scale));
  complete_.clear();
  is_valid_ = is_sound_ = true;
}

void exchange_coordinator::send_plan() {
  const auto& owners = plan_.owners;
  const auto sharers = owners.size() > 1 ? std::optional(owners.front().kind) : std::nullopt;
  if (std::exchange(sharers_, sharers) != sharers)
    host_.happened({event_kind::summing, comm_.self(),
                    !sharers
                        ? "has a star from now on: too few others can sum the gradients"
                        : fmt::format("has partitioned the exchange among {} {}", owners.size(),
                                      sharers == role::worker ? "workers" : "servers")});
  std::set<member> all(plan_.senders.begin(), plan_.senders.end());
  all.insert(plan_.owners.begin(), plan_.owners.end());
  all.insert(plan_.receivers.begin(), plan_.receivers.end());
  all.erase(comm_.self());
  for (const auto other : all)
    comm_.send(other, plan_);
  own_.follow(plan_);
}

// Hearing one can bring about the next.
void exchange_coordinator::hear_own_reports() {
  for (auto reports = own_.take_own_reports(); !reports.empty(); reports = own_.take_own_reports())
    for (const auto& report : reports)
      hear(report);
}

void exchange_coordinator::give_up_on(member owner, member witness) {
  if (unreachable_.insert(owner).second)
    host_.happened(
        {event_kind::unreachable, owner,
         fmt::format("sums no more gradients, since {} cannot reach it; check the address "
                     "that it has given, and its firewall",
                     to_string(witness)),
         true});
}

exchange_coordinator::settlement exchange_coordinator::commit(std::vector<member> holders,
                                                              aggregate& merged) {
  settlement done{.attempt = plan_.committed = plan_.attempt, .holders = std::move(holders)};
  done.is_here = std::erase(done.holders, comm_.self()) > 0;
  if (done.is_here)
    merged.gradient = own_.take_aggregate(done.attempt).value();
  if (training_.given().site == update_site::server)
    merged.gradient = merged.gradient.to(training_.model().parameters.where());
  return done;
}

} // namespace starling
