#include <algorithm>
#include <cmath>
#include <numbers>

#include <starling/actors/algorithms/optimizers/schedule.hpp>

namespace starling {

double learning_rate(const config::optimizer_table& settings, int64_t version, int64_t steps,
                     std::optional<double> share_done) {
  const auto ratio = [](int64_t part, int64_t all) {
    return std::clamp(static_cast<double>(part) / static_cast<double>(std::max<int64_t>(all, 1)),
                      0.0, 1.0);
  };
  const double warmed = settings.lr * ratio(version + 1, settings.warmup);
  const double done =
      share_done.value_or(ratio(version - settings.warmup, steps - settings.warmup));
  const auto is_passed = [&](int64_t milestone) { return milestone <= version; };
  switch (settings.schedule) {
    case config::schedule_kind::cosine:
      return warmed * (1 + std::cos(std::numbers::pi * done)) / 2;
    case config::schedule_kind::linear:
      return warmed * (1 - done);
    case config::schedule_kind::step:
      return warmed *
             std::pow(settings.gamma, std::ranges::count_if(settings.milestones, is_passed));
    case config::schedule_kind::constant:
      break;
  }
  return warmed;
}

} // namespace starling
