#include <utility>

#include <starling/actors/peer/catch_up.hpp>

namespace starling::gossip {

bool catch_up::is_late() const {
  return !has_copied_ && !has_given_up_ && core_.others.vouched([&](const beacon& said) {
    return said.anchor > core_.own.step + steps_apart_max ||
           (said.anchor > 0 && (said.is_late || !has_model_));
  }) > 0;
}

bool catch_up::is_behind() const {
  const auto algorithm = core_.keys.algorithm;
  const bool is_waited_for =
      algorithm != config::gossip_kind::adpsgd && algorithm != config::gossip_kind::learn;
  return core_.others.vouched([&](const beacon& said) {
    // A neighbour may lead by steps that this peer has not been told to skip, and so will take too.
    const auto lead =
        static_cast<double>(said.step) - static_cast<double>(std::max(core_.own.step, said.anchor));
    return core_.is_behind(age_in(said.age) - (is_waited_for ? std::max(lead, 0.0) : 0));
  }) > 0;
}

bool catch_up::advance(occasion now) {
  // Honest neighbours answer in the end, but a liar need not, and there may be too few others.
  const auto& timing = core_.setup.timing;
  has_given_up_ |= now == occasion::start && core_.keys.liars > 0 &&
                   timing.outlasts(ticks_, 2 * timing.timeout + core_.keys.timeout);
  const bool wants = now == occasion::start ? is_late() : now == occasion::training && is_behind();
  if (std::exchange(core_.wants_model, wants) != wants) {
    ++requests_;
    ticks_ = 0;
    seeds_.clear();
  }
  for (auto& [rank, other] : core_.others.all()) {
    serve(rank, other);
    take_seeds(rank, other, now);
  }
  if (seeds_.empty() || std::ssize(seeds_) < seeds_needed(now))
    return false;
  adopt(now);
  return true;
}

void catch_up::serve(int rank, const neighbour& other) {
  const auto& own = core_.own;
  if (!other.is_met()) { // A seed that was under way may have been given up.
    served_.erase(rank);
    return;
  }
  const std::pair request{other.incarnation, other.said.model_request};
  if (request.second == 0 || core_.wants_model || own.step == 0 ||
      other.transfers.open() > core_.keys.max_unacked)
    return;
  const bool is_of_use =
      other.said.phase == beacon::stage::waiting || core_.is_stale(age_in(other.said.age), own.age);
  if (is_of_use && std::exchange(served_[rank], request) != request)
    core_.others.post(rank, {.what = transfer::content::seed,
                             .step = std::max(own.step, core_.copied_step),
                             .tag = run_time(),
                             .weight = {own.fixed_lr.value_or(NAN)},
                             .values = own.values.parameters,
                             .counts = tensor::of(own.counts),
                             .age = {own.age}});
}

void catch_up::take_seeds(int rank, neighbour& other, occasion now) {
  const auto& inbox = other.transfers.inbox();
  for (auto next = inbox.begin(); (next = std::ranges::find(inbox, transfer::content::seed,
                                                            &transfer::what)) != inbox.end();) {
    auto seed = other.transfers.take(next);
    // A neighbour that has restarted too may answer from its checkpoint, before it hears of the
    // run.
    const bool is_of_use =
        now == occasion::start
            ? seed.step >= core_.others.vouched(&beacon::anchor) - steps_apart_max
            : age_in(seed.age) > core_.own.age;
    if (!core_.wants_model || !is_of_use || !core_.others.is_adjacent(rank))
      continue;
    seed.values = core_.own.screen(seed.values);
    if (!seed.values.empty())
      seeds_.insert_or_assign(rank, std::move(seed));
  }
}

/// A median needs 2f + 1 models. This peer's own is the last resort for one of them.
int catch_up::seeds_needed(occasion now) const {
  const int least = 2 * core_.keys.liars;
  const auto senders =
      now == occasion::start ? core_.others.degree() : std::ssize(core_.others.partners());
  return senders <= least || core_.has_waited_too_long(ticks_) ? least : least + 1;
}

int64_t catch_up::run_time() const {
  saved_state state;
  core_.setup.host->stamp(core_.rank(), state);
  return state.number("nanoseconds");
}

void catch_up::adopt(occasion now) {
  auto& own = core_.own;
  std::vector<weights> models;
  std::vector<double> ages;
  std::vector<int64_t> steps;
  std::vector<int64_t> times;
  std::vector<double> rates;
  for (const auto& [rank, seed] : seeds_) {
    models.push_back({seed.values});
    ages.push_back(age_in(seed.age));
    steps.push_back(std::clamp<int64_t>(seed.step, 0, core_.steps()));
    times.push_back(std::max<int64_t>(0, seed.tag));
    rates.push_back(seed.weight.value);
  }
  // Between two, one of which lies, only its own model can decide.
  if (core_.keys.liars > 0 && models.size() % 2 == 0)
    models.push_back({own.values.parameters});
  own.start_over(median_of(models, 0).value().parameters, lower_median(ages));
  ++own.counters.exchanges;
  core_.copied_step = lower_median(steps);
  if (now == occasion::start) { // Later on, the algorithm moves the step when it suits.
    core_.skip_to(core_.copied_step);
    if (const double lr = lower_median(rates); lr >= 0 && core_.keys.liars == 0)
      own.fixed_lr = lr;
    if (const auto& counts = seeds_.begin()->second.counts; counts.type() == dtype::int64)
      own.counts.assign(counts.data<int64_t>(), counts.data<int64_t>() + counts.size());
    saved_state progress; // The host's clock is to be the run's.
    progress.put("step", {own.step});
    progress.put("nanoseconds", {lower_median(times)});
    core_.setup.host->copied(core_.rank(), progress);
  }
  core_.announce(core_.setup.out.self(), event_kind::copied,
                 "has copied its neighbours' model at step " + std::to_string(core_.copied_step));
  seeds_.clear();
  has_copied_ = true;
  core_.wants_model = false;
}

} // namespace starling::gossip
