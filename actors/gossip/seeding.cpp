#include <utility>

#include <starling/actors/gossip/seeding.hpp>

namespace starling::gossip {

bool seeding::is_wanted() const {
  return !is_over_ && core_.others.vouched([&](const beacon& said) {
    return said.anchor > core_.own.step + steps_apart_max ||
           (said.anchor > 0 && (said.is_late || !has_model_));
  }) > 0;
}

void seeding::advance(bool may_adopt) {
  is_over_ |= !may_adopt;
  const auto& own = core_.own;
  const bool is_asking = is_wanted();
  for (auto& [rank, other] : core_.others.all()) {
    if (!is_asking && own.step > 0 && other.is_met() && other.said.wants_model &&
        std::exchange(served_[rank], other.incarnation) != other.incarnation)
      core_.others.post(rank, {.what = transfer::content::seed,
                               .step = own.step,
                               .tag = run_time(),
                               .weight = {own.fixed_lr.value_or(NAN)},
                               .values = own.values.parameters,
                               .counts = tensor::of(own.counts)});
    const auto& inbox = other.transfers.inbox();
    for (auto next = inbox.begin(); (next = std::ranges::find(inbox, transfer::content::seed,
                                                              &transfer::what)) != inbox.end();) {
      auto seed = other.transfers.take(next);
      seed.values =
          is_asking && core_.others.is_adjacent(rank) ? core_.own.screen(seed.values) : tensor();
      // A neighbour that has restarted too may answer from its checkpoint, before it hears of the
      // run.
      if (!seed.values.empty() &&
          seed.step >= core_.others.vouched(&beacon::anchor) - steps_apart_max)
        seeds_.insert_or_assign(rank, std::move(seed));
    }
  }
  const int liars = core_.keys.liars;
  const int enough = core_.has_waited_too_long(ticks_) ? liars + 1 : 2 * liars + 1;
  if (!seeds_.empty() && std::ssize(seeds_) >= std::min(enough, core_.others.degree()))
    adopt();
}

int64_t seeding::run_time() const {
  saved_state state;
  core_.setup.host->stamp(core_.rank(), state);
  return state.number("nanoseconds");
}

void seeding::adopt() {
  auto& own = core_.own;
  std::vector<weights> models;
  std::vector<int64_t> steps;
  std::vector<int64_t> times;
  std::vector<double> rates;
  for (const auto& [rank, seed] : seeds_) {
    models.push_back({seed.values});
    steps.push_back(seed.step);
    times.push_back(std::max<int64_t>(0, seed.tag));
    rates.push_back(seed.weight.value);
  }
  // Between two, one of which lies, only its own model can decide.
  if (core_.keys.liars > 0 && models.size() % 2 == 0)
    models.push_back({own.values.parameters});
  own.start_over(median_of(models, 0).value().parameters);
  core_.skip_to(lower_median(steps));
  if (const double lr = lower_median(rates); lr >= 0 && core_.keys.liars == 0)
    own.fixed_lr = lr;
  if (const auto& counts = seeds_.begin()->second.counts; counts.type() == dtype::int64)
    own.counts.assign(counts.data<int64_t>(), counts.data<int64_t>() + counts.size());
  saved_state progress; // The host's clock is to be the run's.
  progress.put("step", {own.step});
  progress.put("nanoseconds", {lower_median(times)});
  core_.setup.host->copied(core_.rank(), progress);
  core_.announce(core_.setup.out.self(), "copied",
                 "has copied its neighbours' model at step " + std::to_string(own.step));
  seeds_.clear();
  is_over_ = true;
}

} // namespace starling::gossip
