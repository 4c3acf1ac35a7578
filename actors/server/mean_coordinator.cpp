// The exchange among trusted workers. The primary gives out plans until the aggregate of one is
// that of the gradients which the pipeline has accepted, and is with all who need it.
//
// Where a round waits for everyone, the first plan goes out before any push, so that the fragments
// overlap with the backward pass. It fails only if a member is lost or a gradient is rejected.

#include <numeric>
#include <utility>

#include <starling/actors/server/exchange_coordinator.hpp>
#include <starling/actors/server/share_balancer.hpp>

namespace starling {
namespace {

class mean_coordinator : public exchange_coordinator {
public:
  using exchange_coordinator::exchange_coordinator;

  // -- Hearing ------------------------------------------------------------------------------------

  void meet(const view_change& change) override {
    open_round();
    const auto who = change.who;
    unreachable_.erase(who);
    if (change.has_restarted)
      restarted_.insert(who);
    is_valid_ &= !has(plan_.owners, who) && !has(plan_.senders, who) && !has(plan_.receivers, who);
  }

  void forget(member worker) override {
    exchange_coordinator::forget(worker);
    balancer_.forget(worker);
  }

  void hear(const packet& message) override {
    using enum exchange_report::state;
    const auto* report = std::get_if<exchange_report>(&message);
    if (report == nullptr || report->attempt != plan_.attempt)
      return;
    if (report->what == complete || report->what == unsound)
      complete_.insert(report->head.from);
    if (report->what == complete && report->spans.size() == plan_.owners.size())
      spans_[report->head.from] = report->spans;
    is_sound_ &= report->what != unsound;
    is_valid_ &= report->what != spoilt;
    if (report->what == cut_off)
      note_cut(*report);
  }

  std::vector<push> withdraw_lost() override {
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

  // -- Planning and settling ----------------------------------------------------------------------

  void review(std::vector<member> expected, bool is_wanted_here) override {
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

  std::optional<settlement> settle(aggregate& merged) override {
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
    hear_own_reports();
    if (!is_valid_ || !std::ranges::includes(complete_, plan_.receivers))
      return std::nullopt;
    if (!is_sound_) {
      merged = {};
      return settlement{};
    }
    // An owner keeps what a lossy download has left out of its share, and a move would drop that.
    if (!training_.codecs().download)
      learn_bandwidths();
    return commit(plan_.receivers, merged);
  }

protected:
  void begin_round() override {
    restarted_.clear();
    withdrawn_.clear();
  }

  void note_seated(member worker) override {
    restarted_.erase(worker);
    withdrawn_.erase(worker);
  }

private:
  void note_cut(const exchange_report& report) {
    auto others = report.unreachable;
    std::erase_if(others, [&](member other) { return !comm_.members().is_live(other); });
    auto culprits = others;
    std::erase_if(culprits, [&](member other) { return !has(plan_.owners, other); });
    const auto witness = culprits.empty() && !others.empty() ? others.front() : report.head.from;
    if (witness != report.head.from)
      culprits = {report.head.from};
    for (const auto owner : culprits)
      give_up_on(owner, witness);
  }

  // A worker that is being healed, or has been told of no job yet, has enough on its link.
  std::vector<member> owners() const {
    std::vector<member> found;
    std::ranges::copy_if(expected_, std::back_inserter(found), [&](member worker) {
      return workers_.may_own(worker) && !unreachable_.contains(worker);
    });
    if (found.size() > 1 || (found.size() == 1 && expected_.size() == 1))
      return found;
    return training_.given().exchange.is_demanded ? reachable_servers() : std::vector{comm_.self()};
  }

  // Any other worker is sent the aggregate by this server.
  std::vector<member> receivers_with(std::vector<member> workers) const {
    if (is_wanted_here_ || std::ssize(workers) < comm_.members().live(role::worker) ||
        (is_valid_ && has(plan_.receivers, comm_.self())))
      workers.insert(std::ranges::upper_bound(workers, comm_.self()), comm_.self());
    return workers;
  }

  void propose(std::vector<member> senders, std::vector<member> receivers) {
    receivers = receivers_with(std::move(receivers));
    auto owning = owners();
    const auto size = static_cast<int64_t>(training_.gradient_sizes().parameters);
    is_valid_ &= plan_.senders == senders && plan_.owners == owning && plan_.size == size &&
                 std::ranges::includes(receivers, plan_.receivers);
    if (is_valid_ && plan_.receivers == receivers)
      return;
    if (!is_valid_) {
      begin_attempt(balancer_.shares_of(owning, senders.size()));
      spans_.clear();
    }
    plan_.senders = std::move(senders);
    plan_.owners = std::move(owning);
    plan_.receivers = std::move(receivers);
    send_plan();
  }

  bool is_of_accepted_gradients() const {
    const auto is_planned = [&](const auto& item) {
      const auto& [worker, message] = item;
      const bool is_sent = has(plan_.senders, worker) && !(message.loop && message.loop->is_idle);
      return is_sent == training_.has_gradient_of(worker.rank);
    };
    return is_valid_ && std::ranges::all_of(pushes_, is_planned);
  }

  // An owner with a small share has its parts early, however slow their sender is.
  void learn_bandwidths() {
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

  bool is_wanted_here_ = false;
  std::map<member, std::vector<int64_t>> spans_; ///< As each receiver has reported them.
  share_balancer balancer_;
  std::vector<member> expected_; ///< These three are of the open round.
  std::set<member> restarted_;
  std::set<member> withdrawn_;
};

} // namespace

std::unique_ptr<exchange_coordinator> make_mean_coordinator(
    const exchange_coordinator::references& to) {
  return std::make_unique<mean_coordinator>(to);
}

} // namespace starling
