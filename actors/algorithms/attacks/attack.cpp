#include <algorithm>
#include <array>
#include <limits>

#include <starling/actors/algorithms/attacks/attack.hpp>
#include <starling/actors/algorithms/extensions/adapters.hpp>
#include <starling/kernels/invariant.hpp>
#include <starling/kernels/vector_math.hpp>

namespace starling {
namespace {

using limits = std::numeric_limits<float>;

constexpr config::real any_number{.min = limits::lowest()};
constexpr double ipm_tau = 2;
constexpr double alie_tau = 1.5;

tensor filled(size_t size, float value) {
  auto result = tensor::uninitialized(size);
  std::fill_n(result.mutable_data(), size, value);
  return result;
}

tensor dropped(const tensor& own, double p, random_draws& draws) {
  const auto kept = own.to({});
  auto result = draws.uniform(own.size());
  std::ranges::transform(result.values(), kept.values(), result.mutable_data(),
                         [&](float draw, float value) { return draw > 1 - p ? 0 : value; });
  return result;
}

tensor noise(size_t size, double mu, double sigma, random_draws& draws) {
  auto result = draws.normal(size);
  std::ranges::transform(result.values(), result.mutable_data(),
                         [&](float draw) { return static_cast<float>(mu + sigma * draw); });
  return result;
}

/// Plays a round against copies of the server's rule, with one forged vector after another.
class rehearsal {
public:
  explicit rehearsal(const attack::input& given) : given_(&given) {
    invariant(given.server_rule != nullptr, "a search has a defence to try");
    // A real process knows only a few honest rows, and repeats them to fill the quorum.
    const int needed = std::min(given.server_rule->rows_needed(given.faulty), kernels::rows_max);
    while (rows_.size() < given.honest.size() || std::ssize(rows_) + given.copies < needed)
      rows_.push_back(screened(given.honest[rows_.size() % given.honest.size()]));
    honest_count_ = static_cast<int>(rows_.size());
    rows_.resize(rows_.size() + given.copies);
  }

  bool is_possible() const {
    return !given_->server_rule->objection(static_cast<int>(rows_.size()), given_->faulty);
  }

  /// The squared distance from `mean` to the result; zero if there is none.
  double harm(const tensor& forged, const tensor& mean) {
    std::fill(rows_.begin() + honest_count_, rows_.end(), screened(forged));
    auto server_rule = *given_->server_rule;
    const auto result = server_rule({.rows = rows_,
                                     .faulty = given_->faulty,
                                     .trusted_row = server_rule.pivot().value_or(0) % honest_count_,
                                     .seed = given_->seed});
    return result ? kernels::squared_distances_to(std::array{*result}, mean).front() : 0;
  }

private:
  const attack::input* given_;
  std::vector<tensor> rows_;
  int honest_count_;
};

} // namespace

std::vector<config::choice<attack::kind>> attack::kinds() {
  using enum kind;
  const std::vector<std::string> search_keys{"evals", "start", "delta", "ratio"};
  return {{"reverse", reverse, {"scale"}},
          {"random", random},
          {"drop", drop, {"p"}},
          {"sign_flip", sign_flip},
          {"ipm", ipm, {"tau"}},
          {"alie", alie, {"tau"}},
          {"opt_ipm", opt_ipm, search_keys},
          {"opt_alie", opt_alie, search_keys},
          {"mimic", mimic, {"target"}},
          {"gaussian", gaussian, {"mu", "sigma"}},
          {"inf", inf},
          {"nan", nan},
          {"label_flip", label_flip},
          {"silent", silent},
          {"stale", stale},
          {"equivocate", equivocate}};
}

attack attack::read(const config::section& keys) {
  if (!keys.has("attack"))
    keys.refuse("attack", R"(is missing; name one, such as "sign_flip" or "random")");
  attack result;
  using customs = config::registered<custom_attack>;
  const auto chosen = keys.pick("attack", customs::after(kinds(), kind::custom));
  result.name_ = chosen.name;
  result.kind_ = chosen.meaning;
  switch (result.kind_) {
    case kind::custom:
      result.custom_ = customs::read(keys, chosen.name);
      break;
    case kind::reverse:
      result.scale_ = keys.get("scale", any_number, result.scale_);
      break;
    case kind::drop:
      result.p_ = keys.get("p", config::zero_to_one, result.p_);
      break;
    case kind::ipm:
      result.tau_ = keys.get("tau", any_number, ipm_tau);
      break;
    case kind::alie:
      result.tau_ = keys.get("tau", any_number, alie_tau);
      break;
    case kind::opt_ipm:
    case kind::opt_alie:
      result.tau_ = result.kind_ == kind::opt_ipm ? ipm_tau : alie_tau;
      result.search_ = tau_search::read(keys);
      break;
    case kind::mimic:
      result.target_ = keys.get("target", config::whole{}, result.target_);
      break;
    case kind::gaussian:
      result.mu_ = keys.get("mu", any_number, result.mu_);
      result.sigma_ = keys.get("sigma", config::non_negative, result.sigma_);
      break;
    default:
      break;
  }
  return result;
}

bool attack::suits_workers() const {
  return kind_ != kind::stale && kind_ != kind::equivocate;
}

bool attack::suits_servers() const {
  return !needs_honest() && kind_ != kind::gaussian && kind_ != kind::label_flip;
}

bool attack::needs_honest() const {
  using enum kind;
  if (kind_ == custom)
    return custom_.code->needs_honest;
  return std::ranges::count(std::array{sign_flip, ipm, alie, opt_ipm, opt_alie, mimic}, kind_) > 0;
}

tensor attack::forge(const input& given) const {
  random_draws draws({given.seed, "attack"});
  return forge(given, draws);
}

tensor attack::forge(const input& given, random_draws& draws) const {
  invariant(!needs_honest() || !given.honest.empty(), "the attack has honest rows to go by");
  return vector_for(given, draws).to(given.own.where());
}

tensor attack::vector_for(const input& given, random_draws& draws) const {
  switch (kind_) {
    case kind::reverse:
      return kernels::scaled(static_cast<float>(-scale_), given.own);
    case kind::random:
    case kind::equivocate:
      return draws.uniform(given.own.size());
    case kind::drop:
      return dropped(given.own, p_, draws);
    case kind::sign_flip:
    case kind::ipm:
    case kind::alie:
    case kind::opt_ipm:
    case kind::opt_alie:
      return from_honest(given);
    case kind::mimic:
      return given.honest[target_ % std::ssize(given.honest)];
    case kind::gaussian:
      return noise(given.own.size(), mu_, sigma_, draws);
    case kind::inf:
      return filled(given.own.size(), limits::infinity());
    case kind::nan:
      return filled(given.own.size(), limits::quiet_NaN());
    case kind::custom:
      return forge_with(custom_, given.own, given.honest, given.faulty, draws.seed());
    case kind::stale:
      return given.first;
    case kind::label_flip:
    case kind::silent:
      break;
  }
  return given.own;
}

tensor attack::from_honest(const input& given) const {
  const kernels::row_set honest(given.honest);
  const auto mean = mean_of_rows(honest);
  const bool is_alie = kind_ == kind::alie || kind_ == kind::opt_alie;
  const kernels::row_set moments(std::array{mean, is_alie ? deviation_of(honest) : mean});
  const auto vector_at = [&](double tau) {
    return sum_of(moments, is_alie ? kernels::mix{{0, 1}, {1, tau}} : kernels::mix{{0, -tau}});
  };
  if (kind_ != kind::opt_ipm && kind_ != kind::opt_alie)
    return vector_at(tau_);
  rehearsal trial(given);
  if (!trial.is_possible())
    return vector_at(tau_);
  return vector_at(search_.best([&](double tau) { return trial.harm(vector_at(tau), mean); }));
}

attack::tau_search attack::tau_search::read(const config::section& keys) {
  constexpr config::real ratios{.min = 0.5, .max = 1, .excludes_min = true, .excludes_max = true};
  tau_search given;
  given.evaluations = keys.get("evals", config::whole{.min = 1, .max = 1000}, given.evaluations);
  given.start = keys.get("start", any_number, given.start);
  given.delta = keys.get("delta", any_number, given.delta);
  given.ratio = keys.get("ratio", ratios, given.ratio);
  if (given.delta == 0)
    keys.refuse("delta", "the search would never move; give a first step above or below 0");
  return given;
}

double attack::tau_search::best(const std::function<double(double)>& harm) const {
  double tau = start;
  double most_harm = harm(tau);
  double step = delta;
  bool is_growing = true;
  for (int64_t evaluation = 1; evaluation < evaluations; ++evaluation) {
    if (const double next = harm(tau + step); next > most_harm) {
      tau += step;
      most_harm = next;
    } else {
      is_growing = false;
    }
    step *= is_growing ? 2 : ratio;
  }
  return tau;
}

} // namespace starling
