#include <utility>

#include <starling/actors/algorithms/aggregation/rows.hpp>
#include <starling/actors/peer/catch_up.hpp>

namespace starling::gossip {
namespace {

/// Peers that have trained together are seldom further apart, even if they are interrupted.
constexpr int64_t steps_apart_max = 32;

} // namespace

void catch_up::tick() {
  if (wants_model_)
    ticks_ = comm_.is_progressing() ? 0 : ticks_ + 1;
}

void catch_up::note(const view_change& change) {
  served_.erase(change.who.rank); // A seed that was under way may have been given up.
}

bool catch_up::is_late() const {
  return !has_copied_ && !has_given_up_ && neighbours_.vouched([&](const beacon& said) {
    return said.anchor > own_.step + steps_apart_max ||
           (said.anchor > 0 && (said.is_late || !has_model_));
  }) > 0;
}

bool catch_up::is_behind() const {
  const auto algorithm = keys_.algorithm;
  const bool is_waited_for =
      algorithm != config::gossip_kind::adpsgd && algorithm != config::gossip_kind::learn;
  return neighbours_.vouched([&](const beacon& said) {
    // A neighbour may lead by steps that this peer has not been told to skip, and so will take too.
    const auto lead =
        static_cast<double>(said.step) - static_cast<double>(std::max(own_.step, said.anchor));
    return own_.is_behind(age_in(said.age) - (is_waited_for ? std::max(lead, 0.0) : 0));
  }) > 0;
}

bool catch_up::advance(occasion now) {
  // Honest neighbours answer in the end, but a liar need not, and there may be too few others.
  const auto& timing = comm_.timing();
  has_given_up_ |= now == occasion::start && keys_.liars > 0 &&
                   timing.outlasts(ticks_, 2 * timing.timeout + keys_.timeout);
  const bool wants = now == occasion::start ? is_late() : now == occasion::training && is_behind();
  if (std::exchange(wants_model_, wants) != wants) {
    ++requests_;
    ticks_ = 0;
    seeds_.clear();
  }
  for (auto& [rank, other] : neighbours_.all()) {
    serve(rank, other);
    take_seeds(rank, other, now);
  }
  if (seeds_.empty() || std::ssize(seeds_) < seeds_needed(now))
    return false;
  adopt(now);
  return true;
}

void catch_up::serve(int rank, const neighbour& other) {
  const auto& own = own_;
  const int64_t request = other.said.model_request;
  if (request == 0 || !neighbours_.is_met(rank) || wants_model_ || own.step == 0 ||
      neighbours_.unused_by(rank) > keys_.max_unacked)
    return;
  const bool is_of_use =
      other.said.phase == beacon::stage::waiting || own_.is_stale(age_in(other.said.age), own.age);
  if (is_of_use && std::exchange(served_[rank], request) != request)
    neighbours_.post(rank, {.what = peer_values::content::seed,
                            .step = std::max(own.step, copied_step_),
                            .tag = run_time(),
                            .weight = own.fixed_lr.value_or(NAN),
                            .values = own.values.parameters,
                            .counts = tensor::of(own.counts),
                            .age = own.age});
}

void catch_up::take_seeds(int rank, neighbour& other, occasion now) {
  auto& inbox = other.inbox;
  for (auto next = inbox.begin(); (next = std::ranges::find(inbox, peer_values::content::seed,
                                                            &peer_values::what)) != inbox.end();) {
    auto seed = std::move(*next);
    inbox.erase(next);
    // A neighbour that has restarted too may answer from its checkpoint, before it hears of the
    // run.
    const bool is_of_use = now == occasion::start
                               ? seed.step >= neighbours_.vouched(&beacon::anchor) - steps_apart_max
                               : age_in(seed.age) > own_.age;
    if (!wants_model_ || !is_of_use || !neighbours_.is_adjacent(rank))
      continue;
    seed.values = own_.screen(seed.values);
    if (!seed.values.empty())
      seeds_.insert_or_assign(rank, std::move(seed));
  }
}

/// A median needs 2f + 1 models. This peer's own is the last resort for one of them.
int catch_up::seeds_needed(occasion now) const {
  const int least = 2 * keys_.liars;
  const auto senders =
      now == occasion::start ? neighbours_.degree() : std::ssize(neighbours_.partners());
  return senders <= least || comm_.timing().outlasts(ticks_, keys_.timeout) ? least : least + 1;
}

int64_t catch_up::run_time() const {
  saved_state state;
  host_.stamp(comm_.self().rank, state);
  return state.number("nanoseconds");
}

void catch_up::adopt(occasion now) {
  auto& own = own_;
  std::vector<weights> models;
  std::vector<double> ages;
  std::vector<int64_t> steps;
  std::vector<int64_t> times;
  std::vector<double> rates;
  for (const auto& [rank, seed] : seeds_) {
    models.push_back({seed.values});
    ages.push_back(age_in(seed.age));
    steps.push_back(std::clamp<int64_t>(seed.step, 0, own_.steps()));
    times.push_back(std::max<int64_t>(0, seed.tag));
    rates.push_back(seed.weight);
  }
  // Between two, one of which lies, only its own model can decide.
  if (keys_.liars > 0 && models.size() % 2 == 0)
    models.push_back({own.values.parameters});
  own.start_over(median_of(models, 0).value().parameters, lower_median(ages));
  ++own.counters.exchanges;
  copied_step_ = lower_median(steps);
  if (now == occasion::start) { // Later on, the algorithm moves the step when it suits.
    own_.skip_to(copied_step_);
    if (const double lr = lower_median(rates); lr >= 0 && keys_.liars == 0)
      own.fixed_lr = lr;
    if (const auto& counts = seeds_.begin()->second.counts; counts.type() == dtype::int64)
      own.counts.assign(counts.data<int64_t>(), counts.data<int64_t>() + counts.size());
    saved_state progress; // The host's clock is to be the run's.
    progress.put("step", {own.step});
    progress.put("nanoseconds", {lower_median(times)});
    host_.copied(comm_.self().rank, progress);
  }
  host_.happened({event_kind::copied, comm_.self(),
                  "has copied its neighbours' model at step " + std::to_string(copied_step_)});
  seeds_.clear();
  has_copied_ = true;
  wants_model_ = false;
}

} // namespace starling::gossip
