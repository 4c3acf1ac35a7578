// LEARN (El-Mhamdi et al., NeurIPS 2021): every peer is a server to all. A step exchanges gradients
// and applies the rule to the first q; with `non_iid`, it does so again with the results, ever more
// often; then it exchanges models and takes the median of the first q.

#include <bit>
#include <utility>

#include <fmt/format.h>

#include <starling/actors/algorithms/aggregation/quorum_collector.hpp>
#include <starling/actors/peer/mixer.hpp>

namespace starling::gossip {
namespace {

using content = peer_values::content;

/// More exchanges of gradients than any step has.
constexpr int64_t tags = 64;

class all_to_all : public mixer {
public:
  explicit all_to_all(const mixer::references& to)
      : mixer(to), aggregation_(setup_.training.aggregation), seats_(setup_.training.make_rule()) {}

  void begin() override { begin_step(); }
  void take(const tensor& gradient) override { offer(content::gradient, 0, gradient); }

  void advance() override {
    for (auto& [rank, other] : neighbours_.all())
      while (!other.inbox.empty())
        seat(rank, other.take_first());
    do
      spread();
    while (waiting_ && !own_.divergence() && try_next_exchange());
  }

  void note(const view_change& change) override {
    for (auto& [what, kind] : kinds_) {
      kind.sent.erase(change.who.rank);
      if (change.has_restarted)
        kind.theirs.forget(change.who.rank);
    }
  }

  void note_copy() override {
    if (waiting_ == content::share) // Or its stale model would be one of those in the median.
      offer(content::share, 0, own_.values.parameters);
  }

  void tick() override {
    const auto& timing = comm_.timing();
    ++ticks_;
    idle_ticks_ = comm_.is_progressing() ? 0 : idle_ticks_ + 1;
    if (waiting_ && timing.outlasts(idle_ticks_, timing.timeout + timing.join_timeout))
      throw std::runtime_error(fmt::format(
          "step {} has waited {} for the {} peers that its rule needs; start the missing nodes "
          "sooner, or raise network.join_timeout",
          own_.step + 1, config::to_string(timing.timeout + timing.join_timeout),
          aggregation_.rows_needed()));
  }

  bool is_done() const override { return own_.step == own_.steps(); }

private:
  /// Gradients, or models.
  struct traffic {
    std::optional<peer_values> own; ///< The newest.
    std::map<int, int64_t> sent;    ///< The round of the last that each peer has been sent.
    quorum_collector<admitted_row> theirs;
    std::map<int, double> ages; ///< Of the models behind those rows.
  };

  static int64_t round_of(const peer_values& next) { return next.step * tags + next.tag; }

  void begin_step() {
    waiting_.reset();
    // One step behind, it is most likely about to take that step itself.
    const auto reached =
        kinds_[content::gradient].theirs.round_reached_by(aggregation_.faulty() + 1);
    // With a stale model it stays at its old step, whose rows the others ignore.
    if (const int64_t step = reached.value_or(0) / tags;
        step > own_.step + 1 && !copying_.wants_model())
      own_.skip_to(step);
    if (!is_done())
      trainer_.assign(own_.step);
  }

  void offer(content what, int64_t tag, tensor values) {
    auto& kind = kinds_[what];
    kind.own = {
        .what = what, .step = own_.step, .tag = tag, .values = std::move(values), .age = own_.age};
    kind.theirs.close(round_of(*kind.own) - 1);
    waiting_ = what;
    ++offers_;
    ticks_ = idle_ticks_ = 0;
  }

  /// A peer whose link is full gets the newest when there is room, and counts it for earlier
  /// rounds.
  void spread() {
    // Sent by rank, rows would crowd the lowest ranks' links, and those peers would be first in
    // every quorum. So each peer starts at another rank, which changes with each exchange.
    auto partners = neighbours_.partners();
    const int64_t first =
        (comm_.self().rank + offers_) % std::max<int64_t>(1, std::ssize(partners));
    std::ranges::rotate(partners, partners.begin() + first);
    for (const int rank : partners)
      for (auto& [what, kind] : kinds_)
        if (kind.own && neighbours_.unused_by(rank) < keys_.max_unacked &&
            std::exchange(kind.sent.try_emplace(rank, -1).first->second, round_of(*kind.own)) !=
                round_of(*kind.own))
          neighbours_.post(rank, *kind.own);
  }

  /// One that is not sound takes its seat all the same, and meets the rule as one of the f.
  void seat(int from, const peer_values& arrival) {
    // A rule that bears no liar would not bear a stale row either.
    if (aggregation_.faulty() == 0 && own_.is_stale(age_in(arrival.age), own_.age))
      return;
    const auto kind = kinds_.find(arrival.what);
    if (kind == kinds_.end() || arrival.step < 0 || arrival.step >= own_.steps() ||
        arrival.tag < 0 || arrival.tag >= tags)
      own_.count_rejection(outcome::malformed);
    else if (kind->second.theirs.add(
                 from, round_of(arrival),
                 {.worker = from,
                  .gradient = arrival.values.empty() ? tensor() : own_.screen(arrival.values)}))
      kind->second.ages[from] = age_in(arrival.age);
  }

  std::optional<std::vector<admitted_row>> first_rows(const traffic& kind) {
    const auto& own = kind.own.value();
    const int wanted =
        seats_->gradients_per_update(1 + static_cast<int>(neighbours_.partners().size()));
    auto rows = kind.theirs.first(own_.is_mixing ? wanted - 1 : 0, round_of(own));
    rows.push_back({.worker = comm_.self().rank, .gradient = own.values});
    // The default deadline guards against liars. Any other is there to cut off slow peers.
    const auto deadline = seats_->deadline().value_or(keys_.timeout);
    const bool is_default = !seats_->deadline() || deadline == comm_.timing().timeout;
    const bool is_overdue = comm_.timing().outlasts(is_default ? idle_ticks_ : ticks_, deadline);
    if (own_.is_mixing && std::ssize(rows) < (is_overdue ? aggregation_.rows_needed() : wanted))
      return std::nullopt;
    own_.counters.exchanges += std::ssize(rows) - 1;
    std::ranges::sort(rows, {}, &admitted_row::worker);
    return rows;
  }

  bool try_next_exchange() {
    auto& own = own_;
    const auto& kind = kinds_[waiting_.value()];
    const auto rows = first_rows(kind);
    if (!rows)
      return false;
    if (waiting_ == content::share) {
      std::vector<weights> models;
      std::vector<double> ages;
      for (const auto& row : *rows) {
        models.push_back({row.gradient});
        ages.push_back(row.worker == comm_.self().rank ? own.age : kind.ages.at(row.worker));
      }
      if (auto agreed = median_of(models, aggregation_.faulty())) {
        own.values.parameters = std::move(agreed->parameters);
        own.age = lower_median(ages);
      }
      ++own.step;
      begin_step();
      return true;
    }
    const auto& sent = kind.own.value();
    auto result =
        own_.is_mixing ? aggregation_.combine(*rows, round_of(sent)).gradient : sent.values;
    if (keys_.is_non_iid &&
        sent.tag < static_cast<int>(std::bit_width(static_cast<uint64_t>(own.step)))) {
      offer(content::gradient, sent.tag + 1, std::move(result));
      return true;
    }
    own.counters.missed += result.empty() ? 1 : 0;
    lost_rounds_ = result.empty() ? lost_rounds_ + 1 : 0;
    if (lost_rounds_ >= peer_model::skipped_max)
      own.diverge(
          fmt::format("{} rounds in a row were lost to non-finite gradients", lost_rounds_));
    own.descend(result);
    offer(content::share, 0, own.values.parameters);
    return true;
  }

  robust_aggregation aggregation_;
  std::unique_ptr<admission_rule> seats_;
  std::map<content, traffic> kinds_{{content::share, {}}, {content::gradient, {}}};
  std::optional<content> waiting_; ///< Nothing while it computes.
  int64_t ticks_ = 0;
  int64_t idle_ticks_ = 0; ///< With no transfer making progress.
  int64_t offers_ = 0;
  int lost_rounds_ = 0;
};

} // namespace

std::unique_ptr<mixer> make_all_to_all_mixer(const mixer::references& to) {
  return std::make_unique<all_to_all>(to);
}

} // namespace starling::gossip
