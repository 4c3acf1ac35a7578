// Peers that work in steps: compute, push to this step's neighbours, collect theirs, mix. Transfers
// are reliable and sums go by rank, so unless a peer is lost or a wait expires, the link changes no
// bit of the result.

#include <cmath>
#include <map>
#include <utility>

#include <fmt/format.h>

#include <starling/actors/algorithms/mixing/mixing.hpp>
#include <starling/actors/peer/mixer.hpp>
#include <starling/actors/peer/patience.hpp>

namespace starling::gossip {
namespace {

class lockstep : public mixer {
public:
  explicit lockstep(const mixer::references& parts)
      : mixer(parts),
        rule_(make_mixing_rule(keys_, {setup_.training.compressed, own_.values.parameters.size()},
                               setup_.training.compressed.keys.kind)) {}

  void begin() override {
    for (const auto& [rank, other] : neighbours_.all())
      if (neighbours_.state(rank) != presence::live || other.said.is_late)
        for_transfers_[rank] = patience::withheld();
    begin_step();
  }

  void take(const tensor& gradient) override {
    is_slow_ = has_waited_too_long(ticks_);
    if (!std::exchange(is_gradient_stale_, false) && !gradient.empty()) {
      const auto before = own_.values.parameters;
      own_.descend(gradient);
      rule_->note_step(own_, before);
    }
    enter(keys_.overlaps ? stage::collecting : stage::pushing);
  }

  void advance() override {
    // The two ends of a new bridge may both have pushed already, and would wait for each other.
    const auto old_bridges = std::exchange(bridges_, neighbours_.bridges());
    for (const int rank : bridges_)
      if (!std::ranges::binary_search(old_bridges, rank))
        for_transfers_[rank] = patience::withheld();
    while (!own_.divergence() && try_next_stage()) {
    }
  }

  void note(const view_change& change) override {
    if (change.now != presence::live)
      comm_.abandon<peer_values>(change.who);
    if (change.has_restarted || change.now != presence::live)
      rule_->note_loss(change.who.rank);
    rule_->note_upheaval();
    for_transfers_[change.who.rank] = patience::withheld();
    for_room_[change.who.rank] = {}; // Or a peer that joins would race ahead of them all.
  }

  void note_copy() override {
    is_gradient_stale_ = stage_ == stage::computing;
    rule_->note_copy(own_);
    rule_->note_upheaval();
  }

  void tick() override {
    // While the peer waits for its neighbours, bytes that cross a slow link start the wait again.
    ticks_ = stage_ != stage::computing && comm_.is_progressing() ? 0 : ticks_ + 1;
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
      trainer_.assign(own_.step);
  }

  /// The step that this peer should be at. Skipping far without a copy of the model would lose
  /// training, as when a few fast peers come back from a partition. So the peer then takes those
  /// steps itself, unless it is too slow ever to catch up.
  int64_t anchor() const {
    const int64_t told = std::min(neighbours_.vouched(&beacon::anchor), own_.steps());
    const int64_t earned = std::max(own_.step, copying_.copied_step());
    const bool is_far = own_.is_stale(static_cast<double>(earned), static_cast<double>(told));
    return is_far && own_.is_mixing && !is_slow_ ? earned : std::max(told, earned);
  }

  void begin_step() {
    if (const int64_t step = anchor(); step > own_.step) {
      own_.skip_to(step);
      neighbours_.anchor_all(step);
    }
    for (auto& [rank, other] : neighbours_.all()) {
      neighbours_.note_lag(rank,
                           for_transfers_[rank].is_worn_out() || for_room_[rank].is_worn_out());
      if (other.lags && own_.step == own_.steps()) // The result is not to wait for it.
        other.anchor = own_.step;
    }
    if (own_.step == own_.steps())
      enter(stage::done);
    else
      enter(keys_.overlaps ? stage::pushing : stage::computing);
  }

  /// With nobody to wait for, a peer that is cut off would race ahead, and all the others would
  /// then skip to its step. So it waits, for up to `join_timeout`.
  bool waits_for_company() {
    const auto& all = neighbours_.all();
    const bool is_cut_off =
        keys_.graph.size() > 2 &&
        std::ranges::none_of(
            all, [&](const auto& item) { return neighbours_.is_partner(item.first); }) &&
        std::ranges::any_of(
            all, [&](const auto& item) { return neighbours_.state(item.first) == presence::lost; });
    const auto& timing = comm_.timing();
    if (!is_cut_off)
      ticks_alone_.reset();
    else if (!std::exchange(ticks_alone_, ticks_alone_.value_or(0)))
      setup_.host->happened(
          {event_kind::paused, comm_.self(),
           fmt::format("has lost all its neighbours, and waits {} before it trains alone",
                       config::to_string(timing.join_timeout)),
           true});
    return ticks_alone_ && !timing.outlasts(*ticks_alone_, timing.join_timeout);
  }

  bool try_next_stage() {
    if (stage_ != stage::done && waits_for_company()) {
      ticks_ = 0;
      return false;
    }
    if (stage_ == stage::computing) {
      is_slow_ |= has_waited_too_long(ticks_);
      if (is_slow_ && anchor() == own_.steps()) // The run is over, and its gradient of no use.
        begin_step();
      return false;
    }
    const bool is_overdue = has_waited_too_long(ticks_) || anchor() > own_.step;
    if (stage_ == stage::pushing) {
      if (!push(is_overdue))
        return false;
      enter(keys_.overlaps ? stage::computing : stage::collecting);
      return true;
    }
    if (stage_ == stage::done) {
      gather();
      rule_->mix(own_, {});
    }
    if (stage_ != stage::collecting || !collect(is_overdue))
      return false;
    ++own_.step;
    begin_step();
    return true;
  }

  /// Each partner once, by rank. What the others would have had stays at home, and is shared with
  /// any bridges.
  std::vector<edge> with_partners(const std::vector<edge>& slots) const {
    std::map<int, double> weights;
    double home = 1;
    for (const auto& [peer, weight] : slots) {
      if (!neighbours_.is_partner(peer))
        continue;
      weights[peer] += weight;
      home -= weight;
    }
    const auto bridges = neighbours_.bridges();
    for (const int peer : bridges)
      weights[peer] += home / static_cast<double>(bridges.size() + 1);
    std::vector<edge> edges;
    edges.reserve(weights.size());
    for (const auto& [peer, weight] : weights)
      edges.push_back({peer, weight});
    return edges;
  }

  bool is_full(int rank) const { return neighbours_.unused_by(rank) >= keys_.max_unacked; }

  /// Whether nobody can take a transfer, though several might or one has yet to be met. Then it is
  /// this peer that is out of step, and nothing else would hold it back.
  bool is_far_ahead() const {
    int full = 0;
    bool is_any_absent = false;
    for (const auto& [rank, other] : neighbours_.all()) {
      if (!keys_.graph.ever_sends(comm_.self().rank, rank) && !neighbours_.is_bridge_to(rank))
        continue;
      if (neighbours_.is_partner(rank) && !is_full(rank))
        return false;
      full += neighbours_.is_partner(rank) ? 1 : 0;
      is_any_absent |= neighbours_.state(rank) == presence::absent;
    }
    return full > 1 || is_any_absent;
  }

  /// Leaves out those that have no room, and tells them to skip ahead.
  std::vector<edge> with_room(std::vector<edge> to) {
    for (const auto& next : to) {
      auto& room = for_room_[next.peer];
      if (!is_full(next.peer)) {
        room.renew(own_.step);
        room.praise(keys_.max_unacked + punctual_to_be_forgiven);
        continue;
      }
      room.doubt();
      rule_->note_upheaval();
      if (has_waited_too_long(ticks_) && !room.has_run_out())
        give_up_on(next.peer);
      neighbours_[next.peer].anchor = own_.step;
    }
    std::erase_if(to, [&](const edge& next) { return is_full(next.peer); });
    return to;
  }

  bool push(bool is_overdue) {
    auto to = with_partners(keys_.graph.out(comm_.self().rank, own_.step));
    std::erase_if(to, [&](const edge& next) { return neighbours_.is_done(next.peer); });
    const auto holds_back = [&](const edge& next) {
      return is_full(next.peer) && !for_room_[next.peer].has_run_out();
    };
    if (!is_overdue && (std::ranges::any_of(to, holds_back) || is_far_ahead())) {
      gather(); // The neighbour may be waiting for room too.
      return false;
    }
    to = with_room(std::move(to));
    // With gossip off, empty transfers keep the peers in step.
    auto shares = rule_->push(own_, own_.is_mixing ? to : std::span<edge>());
    shares.resize(to.size());
    for (size_t index = 0; index < to.size(); ++index) {
      using enum peer_values::content;
      neighbours_.post(to[index].peer, {.what = shares[index].is_public_copy ? public_copy : share,
                                        .step = own_.step,
                                        .weight = shares[index].weight,
                                        .values = std::move(shares[index].values),
                                        .age = own_.age});
    }
    return true;
  }

  /// Takes the transfers up to this step. Later ones wait for theirs.
  void gather() {
    const int64_t step = own_.step;
    for (auto& [rank, other] : neighbours_.all()) {
      const auto& inbox = other.inbox;
      while (!inbox.empty() && (inbox.front().step <= step || is_done())) {
        const auto arrival = other.take_first();
        const bool is_stale = own_.is_stale(age_in(arrival.age), own_.age);
        const bool is_late = arrival.step != step || is_stale;
        note_arrival(rank, arrival, is_stale);
        if (!arrival.values.empty())
          rule_->take(own_, rank,
                      {arrival.weight, arrival.values,
                       arrival.what == peer_values::content::public_copy, arrival.age},
                      is_late);
        // A transfer with neither values nor a weight is from a peer whose gossip is off.
        if (is_late || !own_.is_mixing || (arrival.values.empty() && std::isnan(arrival.weight)))
          rule_->note_upheaval();
      }
    }
  }

  void note_arrival(int rank, const peer_values& arrival, bool is_stale) {
    const int64_t step = own_.step;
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
        neighbours_[rank].said.model_request == 0)
      ticks_ = 0;
    furthest = std::max(furthest, arrival.step);
  }

  bool is_awaited(int rank) {
    const auto& other = neighbours_[rank];
    const bool is_through =
        neighbours_.is_done(rank) &&
        other.said.sent <= comm_.transfers(member::peer(rank)).last_received_in_order();
    // Transfers come in order, so one of a later step shows that there is none for this.
    return !on_time_.contains(rank) && !for_transfers_[rank].has_run_out() && !is_through &&
           other.inbox.empty();
  }

  bool collect(bool is_overdue) {
    gather();
    const auto slots = keys_.graph.in(comm_.self().rank, own_.step);
    auto from = with_partners(slots);
    for (const auto& [peer, weight] : from) {
      if (is_awaited(peer) && !is_overdue)
        return false;
      if (is_awaited(peer) && has_waited_too_long(ticks_))
        give_up_on(peer);
    }
    for (const auto& [peer, weight] : from) {
      if (on_time_.contains(peer))
        continue;
      rule_->note_upheaval();
      if (const auto& other = neighbours_[peer]; other.inbox.empty() && other.said.step < own_.step)
        for_transfers_[peer].doubt();
    }
    own_.counters.missed += std::ranges::count_if(
        slots, [&](const edge& next) { return !on_time_.contains(next.peer); });
    std::erase_if(from, [&](const edge& next) { return !own_.is_mixing || !on_time_[next.peer]; });
    rule_->mix(own_, from);
    mix_ages(from);
    on_time_.clear();
    return true;
  }

  void mix_ages(const std::vector<edge>& from) {
    double pull = 0;
    double total = 1;
    for (const auto& [peer, weight] : from) {
      const double theirs = on_time_[peer].value_or(0);
      if (own_.is_behind(theirs)) // Only a copy makes up for so much.
        continue;
      const double gap = theirs - own_.age;
      pull += weight * (keys_.distrusts() ? std::clamp(gap, -age_gap_max, age_gap_max) : gap);
      total += weight;
    }
    own_.age += pull / total;
  }

  void give_up_on(int rank) {
    const auto lapses = [&] {
      return std::max(for_transfers_[rank].lapses(), for_room_[rank].lapses());
    };
    const int before = lapses();
    for_transfers_[rank].lapse(own_.step);
    for_room_[rank].lapse(own_.step);
    if (before == 1 && lapses() == 2)
      setup_.host->happened({event_kind::lags, member::peer(rank),
                             "keeps its neighbours waiting, and they go on without it; if a step "
                             "just takes that long, raise gossip.gossip_timeout",
                             true});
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

std::unique_ptr<mixer> make_lockstep_mixer(const mixer::references& to) {
  return std::make_unique<lockstep>(to);
}

} // namespace starling::gossip
