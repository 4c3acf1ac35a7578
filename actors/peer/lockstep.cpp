// Peers that work in steps: compute, push to this step's neighbours, collect theirs, mix. Transfers
// are reliable and sums go by rank, so unless a peer is lost or a wait expires, the link changes no
// bit of the result.

#include <cmath>
#include <map>

#include <fmt/format.h>

#include <starling/actors/algorithms/mixing/mixing.hpp>
#include <starling/actors/peer/mixer.hpp>
#include <starling/actors/peer/patience.hpp>

namespace starling::gossip {
namespace {

class lockstep : public mixer {
public:
  explicit lockstep(peer_core& core)
      : mixer(core),
        rule_(make_mixing_rule(core.keys,
                               {core.setup.training.compressed, core.own.values.parameters.size()},
                               core.setup.training.compressed.keys.kind)) {}

  void begin() override {
    for (const auto& [rank, other] : core_.others.all())
      if (other.state != presence::live || other.said.is_late)
        for_transfers_[rank] = patience::withheld();
    begin_step();
  }

  void take(const tensor& gradient) override {
    is_slow_ = core_.has_waited_too_long(ticks_);
    if (!std::exchange(is_gradient_stale_, false) && !gradient.empty()) {
      const auto before = core_.own.values.parameters;
      core_.own.descend(gradient);
      rule_->note_step(core_.own, before);
    }
    enter(core_.keys.overlaps ? stage::collecting : stage::pushing);
  }

  void advance() override {
    // The two ends of a new bridge may both have pushed already, and would wait for each other.
    const auto old_bridges = std::exchange(bridges_, core_.others.bridges());
    for (const int rank : bridges_)
      if (!std::ranges::binary_search(old_bridges, rank))
        for_transfers_[rank] = patience::withheld();
    while (!core_.own.divergence() && try_next_stage()) {
    }
  }

  void note(const neighbourhood::change& change) override {
    if (change.now != presence::live)
      core_.others[change.rank].transfers.abandon();
    if (change.has_restarted || change.now != presence::live)
      rule_->note_loss(change.rank);
    rule_->note_upheaval();
    for_transfers_[change.rank] = patience::withheld();
    for_room_[change.rank] = {}; // Or a peer that joins would race ahead of them all.
  }

  void note_copy() override {
    is_gradient_stale_ = stage_ == stage::computing;
    rule_->note_copy(core_.own);
    rule_->note_upheaval();
  }

  void tick() override {
    ++ticks_;
    if (ticks_alone_)
      ++*ticks_alone_;
  }

  bool is_done() const override { return stage_ == stage::done; }

private:
  enum class stage : uint8_t { computing, pushing, collecting, done };

  static constexpr int punctual_to_be_forgiven = 3;
  /// Where peers may lie, no neighbour's age counts as further from this peer's.
  static constexpr double age_gap_max = 4;

  void enter(stage next) {
    stage_ = next;
    ticks_ = 0;
    if (next == stage::computing)
      core_.assign(core_.own.step);
  }

  /// The step that this peer should be at. Skipping far without a copy of the model would lose
  /// training, as when a few fast peers come back from a partition. So the peer then takes those
  /// steps itself, unless it is too slow ever to catch up.
  int64_t anchor() const {
    const int64_t told = std::min(core_.others.vouched(&beacon::anchor), core_.steps());
    const int64_t earned = std::max(core_.own.step, core_.copied_step);
    const bool is_far = core_.is_stale(static_cast<double>(earned), static_cast<double>(told));
    return is_far && core_.is_mixing && !is_slow_ ? earned : std::max(told, earned);
  }

  void begin_step() {
    if (const int64_t step = anchor(); step > core_.own.step) {
      core_.skip_to(step);
      core_.others.anchor_all(step);
    }
    for (auto& [rank, other] : core_.others.all()) {
      core_.others.note_lag(rank,
                            for_transfers_[rank].is_worn_out() || for_room_[rank].is_worn_out());
      if (other.lags && core_.own.step == core_.steps()) // The result is not to wait for it.
        other.anchor = core_.own.step;
    }
    if (core_.own.step == core_.steps())
      enter(stage::done);
    else
      enter(core_.keys.overlaps ? stage::pushing : stage::computing);
  }

  /// With nobody to wait for, a peer that is cut off would race ahead, and all the others would
  /// then skip to its step. So it waits, for up to `join_timeout`.
  bool waits_for_company() {
    const auto& all = core_.others.all();
    const bool is_cut_off =
        core_.keys.graph.size() > 2 &&
        std::ranges::none_of(
            all, [&](const auto& item) { return core_.others.is_partner(item.first); }) &&
        std::ranges::any_of(all,
                            [](const auto& item) { return item.second.state == presence::lost; });
    const auto& timing = core_.setup.timing;
    if (!is_cut_off)
      ticks_alone_.reset();
    else if (!std::exchange(ticks_alone_, ticks_alone_.value_or(0)))
      core_.announce(member::peer(core_.rank()), event_kind::paused,
                     fmt::format("has lost all its neighbours, and waits {} before it trains alone",
                                 config::to_string(timing.join_timeout)),
                     true);
    return ticks_alone_ && !timing.outlasts(*ticks_alone_, timing.join_timeout);
  }

  bool try_next_stage() {
    if (stage_ != stage::done && waits_for_company()) {
      ticks_ = 0;
      return false;
    }
    if (stage_ == stage::computing) {
      is_slow_ |= core_.has_waited_too_long(ticks_);
      if (is_slow_ && anchor() == core_.steps()) // The run is over, and its gradient of no use.
        begin_step();
      return false;
    }
    const bool is_overdue = core_.has_waited_too_long(ticks_) || anchor() > core_.own.step;
    if (stage_ == stage::pushing) {
      if (!push(is_overdue))
        return false;
      enter(core_.keys.overlaps ? stage::computing : stage::collecting);
      return true;
    }
    if (stage_ == stage::done) {
      gather();
      rule_->mix(core_.own, {});
    }
    if (stage_ != stage::collecting || !collect(is_overdue))
      return false;
    ++core_.own.step;
    begin_step();
    return true;
  }

  /// Each partner once, by rank. What the others would have had stays at home, and is shared with
  /// any bridges.
  std::vector<edge> with_partners(const std::vector<edge>& slots) const {
    std::map<int, double> weights;
    double home = 1;
    for (const auto& [peer, weight] : slots) {
      if (!core_.others.is_partner(peer))
        continue;
      weights[peer] += weight;
      home -= weight;
    }
    const auto bridges = core_.others.bridges();
    for (const int peer : bridges)
      weights[peer] += home / static_cast<double>(bridges.size() + 1);
    std::vector<edge> edges;
    edges.reserve(weights.size());
    for (const auto& [peer, weight] : weights)
      edges.push_back({peer, weight});
    return edges;
  }

  bool is_full(int rank) const {
    return core_.others[rank].transfers.open() >= core_.keys.max_unacked;
  }

  /// Whether nobody can take a transfer, though several might or one has yet to be met. Then it is
  /// this peer that is out of step, and nothing else would hold it back.
  bool is_far_ahead() const {
    int full = 0;
    bool is_any_absent = false;
    for (const auto& [rank, other] : core_.others.all()) {
      if (!core_.keys.graph.ever_sends(core_.rank(), rank) && !core_.others.is_bridge_to(rank))
        continue;
      if (core_.others.is_partner(rank) && !is_full(rank))
        return false;
      full += core_.others.is_partner(rank) ? 1 : 0;
      is_any_absent |= other.state == presence::absent;
    }
    return full > 1 || is_any_absent;
  }

  /// Leaves out those that have no room, and tells them to skip ahead.
  std::vector<edge> with_room(std::vector<edge> to) {
    for (const auto& next : to) {
      auto& room = for_room_[next.peer];
      if (!is_full(next.peer)) {
        room.renew(core_.own.step);
        room.praise(core_.keys.max_unacked + punctual_to_be_forgiven);
        continue;
      }
      room.doubt();
      rule_->note_upheaval();
      if (core_.has_waited_too_long(ticks_) && !room.has_run_out())
        give_up_on(next.peer);
      core_.others[next.peer].anchor = core_.own.step;
    }
    std::erase_if(to, [&](const edge& next) { return is_full(next.peer); });
    return to;
  }

  bool push(bool is_overdue) {
    auto to = with_partners(core_.keys.graph.out(core_.rank(), core_.own.step));
    std::erase_if(to, [&](const edge& next) { return core_.others[next.peer].is_done(); });
    const auto holds_back = [&](const edge& next) {
      return is_full(next.peer) && !for_room_[next.peer].has_run_out();
    };
    if (!is_overdue && (std::ranges::any_of(to, holds_back) || is_far_ahead())) {
      gather(); // The neighbour may be waiting for room too.
      return false;
    }
    to = with_room(std::move(to));
    // With gossip off, empty transfers keep the peers in step.
    auto transfers = rule_->push(core_.own, core_.is_mixing ? to : std::span<edge>());
    transfers.resize(to.size());
    for (size_t index = 0; index < to.size(); ++index) {
      transfers[index].step = core_.own.step;
      transfers[index].age = {core_.own.age};
      core_.others.post(to[index].peer, std::move(transfers[index]));
    }
    return true;
  }

  /// Takes the transfers up to this step. Later ones wait for theirs.
  void gather() {
    const int64_t step = core_.own.step;
    for (auto& [rank, other] : core_.others.all()) {
      const auto& inbox = other.transfers.inbox();
      while (!inbox.empty() && (inbox.front().step <= step || is_done())) {
        const auto arrival = other.transfers.take(inbox.begin());
        const bool is_stale = core_.is_stale(age_in(arrival.age), core_.own.age);
        const bool is_late = arrival.step != step || is_stale;
        note_arrival(rank, arrival, is_stale);
        if (!arrival.values.empty())
          rule_->take(core_.own, rank, arrival, is_late);
        // A transfer with neither values nor a weight is from a peer whose gossip is off.
        if (is_late || !core_.is_mixing ||
            (arrival.values.empty() && std::isnan(arrival.weight.value)))
          rule_->note_upheaval();
      }
    }
  }

  void note_arrival(int rank, const transfer& arrival, bool is_stale) {
    const int64_t step = core_.own.step;
    auto& transfers = for_transfers_[rank];
    transfers.renew(step);
    if (arrival.step == step) {
      on_time_[rank] =
          arrival.values.empty() || is_stale ? std::nullopt : std::optional(age_in(arrival.age));
      transfers.praise(punctual_to_be_forgiven);
    }
    // One that is catching up gets the time for it: where peers may lie, it would not skip to the
    // step of a lone leader. A liar can have this once a step, and could be as slow without it.
    auto& furthest = furthest_steps_[rank];
    if (arrival.step > furthest && arrival.step < step && !transfers.has_run_out() &&
        core_.others[rank].said.model_request == 0)
      ticks_ = 0;
    furthest = std::max(furthest, arrival.step);
  }

  bool is_awaited(int rank) {
    const auto& other = core_.others[rank];
    const bool is_through = other.is_done() && other.said.sent <= other.transfers.last_received();
    // Transfers come in order, so one of a later step shows that there is none for this.
    return !on_time_.contains(rank) && !for_transfers_[rank].has_run_out() && !is_through &&
           other.transfers.inbox().empty();
  }

  bool collect(bool is_overdue) {
    gather();
    const auto slots = core_.keys.graph.in(core_.rank(), core_.own.step);
    auto from = with_partners(slots);
    for (const auto& [peer, weight] : from) {
      if (is_awaited(peer) && !is_overdue)
        return false;
      if (is_awaited(peer) && core_.has_waited_too_long(ticks_))
        give_up_on(peer);
    }
    for (const auto& [peer, weight] : from) {
      if (on_time_.contains(peer))
        continue;
      rule_->note_upheaval();
      if (const auto& other = core_.others[peer];
          other.transfers.inbox().empty() && other.said.step < core_.own.step)
        for_transfers_[peer].doubt();
    }
    core_.own.counters.missed += std::ranges::count_if(
        slots, [&](const edge& next) { return !on_time_.contains(next.peer); });
    std::erase_if(from, [&](const edge& next) { return !core_.is_mixing || !on_time_[next.peer]; });
    rule_->mix(core_.own, from);
    mix_ages(from);
    on_time_.clear();
    return true;
  }

  void mix_ages(const std::vector<edge>& from) {
    double pull = 0;
    double total = 1;
    for (const auto& [peer, weight] : from) {
      const double theirs = on_time_[peer].value_or(0);
      if (core_.is_behind(theirs)) // Only a copy makes up for so much.
        continue;
      const double gap = theirs - core_.own.age;
      pull += weight * (core_.keys.distrusts() ? std::clamp(gap, -age_gap_max, age_gap_max) : gap);
      total += weight;
    }
    core_.own.age += pull / total;
  }

  void give_up_on(int rank) {
    const auto lapses = [&] {
      return std::max(for_transfers_[rank].lapses(), for_room_[rank].lapses());
    };
    const int before = lapses();
    for_transfers_[rank].lapse(core_.own.step);
    for_room_[rank].lapse(core_.own.step);
    if (before == 1 && lapses() == 2)
      core_.announce(
          member::peer(rank), event_kind::lags,
          "keeps its neighbours waiting, and they go on without it; if a step or a model "
          "just takes that long, raise gossip.gossip_timeout",
          true);
  }

  std::unique_ptr<mixing_rule> rule_;
  stage stage_ = stage::computing;
  int64_t ticks_ = 0;
  bool is_slow_ = false; ///< Its gradient takes longer than its neighbours wait.
  bool is_gradient_stale_ = false;
  /// Whose transfer for this step has come and, if it has a model that is fit to mix, its age.
  std::map<int, std::optional<double>> on_time_;
  std::vector<int> bridges_;
  std::map<int, patience> for_transfers_;
  std::map<int, patience> for_room_;
  std::map<int, int64_t> furthest_steps_; ///< Of the transfers from each neighbour.
  std::optional<int64_t> ticks_alone_;
};

} // namespace

std::unique_ptr<mixer> make_lockstep_mixer(peer_core& core) {
  return std::make_unique<lockstep>(core);
}

} // namespace starling::gossip
