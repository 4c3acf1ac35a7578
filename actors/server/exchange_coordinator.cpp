#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

#include <fmt/format.h>

#include <starling/actors/server/exchange_coordinator.hpp>

namespace starling {
namespace {

bool has(const std::vector<member>& sorted, member who) {
  return std::ranges::binary_search(sorted, who);
}

} // namespace

exchange_coordinator::exchange_coordinator(pipeline& training, communicator& comm,
                                           fragment_exchange& own, observer& host,
                                           std::vector<int> may_own)
    : training_(training), comm_(comm), own_(own), host_(host), may_own_(std::move(may_own)) {
  const uint64_t draw = comm.incarnation() % (INT64_MAX / attempts_of_server);
  plan_.attempt = static_cast<int64_t>(draw) * attempts_of_server;
}

// -- Hearing --------------------------------------------------------------------------------------

void exchange_coordinator::open_round() {
  if (std::exchange(round_, training_.round()) == training_.round())
    return;
  pushes_.clear();
  restarted_.clear();
  withdrawn_.clear();
  is_valid_ = is_closed_ = false;
}

void exchange_coordinator::start_over() {
  round_ = 0;
  open_round();
}

void exchange_coordinator::meet(const view_change& change) {
  open_round();
  const auto who = change.who;
  unreachable_.erase(who);
  if (change.has_restarted)
    restarted_.insert(who);
  is_valid_ &= !has(plan_.owners, who) && !has(plan_.senders, who) && !has(plan_.receivers, who);
}

void exchange_coordinator::note(const push& message, outcome result) {
  open_round();
  if (message.seq != round_ || !training_.is_seated(message.head.from.rank) ||
      result == outcome::duplicate)
    return;
  pushes_.insert_or_assign(message.head.from, message);
  restarted_.erase(message.head.from);
  withdrawn_.erase(message.head.from);
}

void exchange_coordinator::hear(const exchange_report& report) {
  using enum exchange_report::state;
  if (report.attempt != plan_.attempt)
    return;
  if (report.what == complete || report.what == unsound)
    complete_.insert(report.head.from);
  if (report.what == complete && report.spans.size() == plan_.owners.size())
    spans_[report.head.from] = report.spans;
  is_sound_ &= report.what != unsound;
  is_valid_ &= report.what != spoilt;
  if (report.what == cut_off)
    note_cut(report);
}

void exchange_coordinator::note_cut(const exchange_report& report) {
  auto others = report.unreachable;
  std::erase_if(others, [&](member other) { return !comm_.members().is_live(other); });
  auto culprits = others;
  std::erase_if(culprits, [&](member other) { return !has(plan_.owners, other); });
  const auto witness = culprits.empty() && !others.empty() ? others.front() : report.head.from;
  if (witness != report.head.from)
    culprits = {report.head.from};
  for (const auto owner : culprits)
    if (unreachable_.insert(owner).second)
      host_.happened({event_kind::unreachable, owner,
                      fmt::format("and {} cannot reach each other, so it sums no more gradients; "
                                  "check its address and its firewall",
                                  to_string(witness)),
                      true});
}

std::vector<push> exchange_coordinator::withdraw_lost() {
  open_round();
  std::vector<push> lost;
  std::erase_if(pushes_, [&](const auto& item) {
    const auto worker = item.first;
    if (comm_.members().is_live(worker) && !restarted_.contains(worker))
      return false;
    training_.withdraw(worker.rank);
    withdrawn_.insert(worker);
    lost.push_back(item.second);
    return true;
  });
  return lost;
}

// -- Planning -------------------------------------------------------------------------------------

// A worker that is being healed, or has been told of no job yet, has enough on its link.
std::vector<member> exchange_coordinator::owners() const {
  std::vector<member> found;
  if (!training_.given().exchange.is_partitioned)
    return {comm_.self()};
  std::ranges::copy_if(expected_, std::back_inserter(found), [&](member worker) {
    return std::ranges::binary_search(may_own_, worker.rank) && !unreachable_.contains(worker);
  });
  if (found.size() > 1 || (found.size() == 1 && expected_.size() == 1))
    return found;
  found = comm_.members().live_others(role::server);
  std::erase_if(found, [&](member server) { return unreachable_.contains(server); });
  found.insert(std::ranges::upper_bound(found, comm_.self()), comm_.self());
  return found;
}

// Any other worker is sent the aggregate by this server.
std::vector<member> exchange_coordinator::receivers_with(std::vector<member> workers) const {
  if (is_wanted_here_ || std::ssize(workers) < comm_.members().live(role::worker) ||
      (is_valid_ && has(plan_.receivers, comm_.self())))
    workers.insert(std::ranges::upper_bound(workers, comm_.self()), comm_.self());
  return workers;
}

void exchange_coordinator::review(std::vector<member> expected, bool is_wanted_here) {
  open_round();
  std::erase_if(expected, [&](member worker) {
    return withdrawn_.contains(worker) && training_.is_seated(worker.rank);
  });
  expected_ = std::move(expected);
  is_wanted_here_ = is_wanted_here;
  if (!is_closed_ && !expected_.empty() && training_.asks_all_each_round() &&
      !training_.rule().deadline())
    propose(expected_, expected_);
}

void exchange_coordinator::propose(std::vector<member> senders, std::vector<member> receivers) {
  receivers = receivers_with(std::move(receivers));
  auto owning = owners();
  const auto size = static_cast<int64_t>(training_.gradient_sizes().parameters);
  is_valid_ &= plan_.senders == senders && plan_.owners == owning && plan_.size == size &&
               std::ranges::includes(receivers, plan_.receivers);
  if (is_valid_ && plan_.receivers == receivers)
    return;
  if (!std::exchange(is_valid_, true)) {
    ++plan_.attempt;
    complete_.clear();
    spans_.clear();
    plan_.share_ends.clear();
    for (double end = 0; const double share : balancer_.shares_of(owning, senders.size()))
      plan_.share_ends.push_back(std::llround((end += share) * fragment_layout::share_scale));
    is_sound_ = true;
  }
  plan_.round = round_;
  plan_.size = size;
  plan_.senders = std::move(senders);
  plan_.owners = std::move(owning);
  plan_.receivers = std::move(receivers);
  send_plan();
}

void exchange_coordinator::send_plan() {
  std::set<member> all(plan_.senders.begin(), plan_.senders.end());
  all.insert(plan_.owners.begin(), plan_.owners.end());
  all.insert(plan_.receivers.begin(), plan_.receivers.end());
  all.erase(comm_.self());
  for (const auto other : all)
    comm_.send(other, plan_);
  own_.follow(plan_);
}

// -- Settling -------------------------------------------------------------------------------------

bool exchange_coordinator::is_of_accepted_gradients() const {
  const auto is_planned = [&](const auto& item) {
    const auto& [worker, message] = item;
    const bool is_sent = has(plan_.senders, worker) && !(message.loop && message.loop->is_idle);
    return is_sent == training_.has_gradient_of(worker.rank);
  };
  return is_valid_ && std::ranges::all_of(pushes_, is_planned);
}

// An owner with a small share has its parts early, however slow their sender is.
void exchange_coordinator::learn_bandwidths() {
  std::vector<int64_t> shares(plan_.owners.size());
  std::adjacent_difference(plan_.share_ends.begin(), plan_.share_ends.end(), shares.begin());
  std::vector<const std::vector<int64_t>*> witnesses;
  const int64_t largest = std::ranges::max(shares);
  for (size_t index = 0; index < shares.size(); ++index)
    if (spans_.contains(plan_.owners[index]) && 2 * shares[index] >= largest)
      witnesses.push_back(&spans_.at(plan_.owners[index]));
  std::vector<double> seconds;
  for (size_t index = 0; index < shares.size(); ++index) {
    std::vector<int64_t> spans;
    for (const auto* reported : witnesses)
      if ((*reported)[index] > 0)
        spans.push_back((*reported)[index]);
    seconds.push_back(spans.empty() ? 0 : 1e-6 * static_cast<double>(lower_median(spans)));
  }
  balancer_.note_round(seconds);
}

std::optional<exchange_coordinator::settlement> exchange_coordinator::settle(aggregate& merged) {
  const auto has_pushed = [&](member worker) { return pushes_.contains(worker); };
  if (!is_closed_ && is_valid_ && !std::ranges::all_of(plan_.senders, has_pushed))
    return std::nullopt;
  if (merged.is_lost())
    return settlement{};
  if (is_closed_ || !is_of_accepted_gradients()) {
    is_closed_ = true;
    std::vector<member> senders;
    std::vector<member> receivers;
    for (const auto& [worker, message] : pushes_) {
      receivers.push_back(worker);
      if (training_.has_gradient_of(worker.rank))
        senders.push_back(worker);
    }
    propose(std::move(senders), std::move(receivers));
  }
  for (const auto& report : own_.take_own_reports())
    hear(report);
  if (!is_valid_ || !std::ranges::includes(complete_, plan_.receivers))
    return std::nullopt;
  if (!is_sound_) {
    merged = {};
    return settlement{};
  }
  // An owner keeps what a lossy download has left out of its share, and a move would drop that.
  if (!training_.codecs().download)
    learn_bandwidths();
  settlement done{.attempt = plan_.committed = plan_.attempt, .holders = plan_.receivers};
  done.is_here = std::erase(done.holders, comm_.self()) > 0;
  if (done.is_here)
    merged.gradient = own_.take_aggregate(done.attempt).value();
  if (training_.given().site == update_site::server)
    merged.gradient = merged.gradient.to(training_.model().parameters.where());
  return done;
}

} // namespace starling
