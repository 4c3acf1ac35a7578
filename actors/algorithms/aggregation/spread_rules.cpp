#include <algorithm>
#include <cmath>
#include <limits>

#include <fmt/format.h>

#include <starling/actors/algorithms/aggregation/spread.hpp>
#include <starling/actors/algorithms/aggregation/spread_rules.hpp>

namespace starling::robust {
namespace {

constexpr double infinity = std::numeric_limits<double>::infinity();

/// Grows subsets in dictionary order, and drops each as soon as it is too wide to win.
class subset_search {
public:
  subset_search(const subset_rule& judge, matrix distances, int size)
      : judge_(&judge), distances_(std::move(distances)), size_(size) {
    extend(0, 0);
  }

  const std::vector<int>& best() const { return best_; }

private:
  void extend(int first, double diameter) {
    const auto missing = size_ - std::ssize(subset_);
    if (missing == 0) {
      if (const double cost = judge_->cost(distances_, subset_, diameter); cost < least_cost_) {
        least_cost_ = cost;
        best_ = subset_;
      }
      return;
    }
    for (int row = first; row + missing <= std::ssize(distances_); ++row) {
      double widened = diameter;
      for (const int member : subset_)
        widened = std::max(widened, distances_[row][member]);
      if (widened >= least_cost_)
        continue;
      subset_.push_back(row);
      extend(row + 1, widened);
      subset_.pop_back();
    }
  }

  const subset_rule* judge_;
  matrix distances_;
  int size_;
  std::vector<int> subset_;
  std::vector<int> best_;
  double least_cost_ = infinity;
};

/// C(n, k), which is exact as far as `max_subsets` goes.
double subsets_of(int n, int k) {
  double count = 1;
  for (int taken = 1; taken <= k; ++taken)
    count = count / taken * (n - k + taken);
  return std::round(count);
}

double total_of(const mix& weights) {
  double total = 0;
  for (const auto& part : weights)
    total += part.factor;
  return total;
}

mix normalised(mix weights) {
  const double total = total_of(weights);
  for (auto& part : weights)
    part.factor /= total;
  return weights;
}

/// Scales each weight by 1 − (offset / largest offset)², and drops those that reach zero.
void filter(mix& weights, std::span<const double> offsets) {
  double largest = 0;
  for (const double offset : offsets)
    largest = std::max(largest, std::abs(offset));
  for (size_t i = 0; i < weights.size(); ++i) {
    const double ratio = largest > 0 ? offsets[i] / largest : 1;
    weights[i].factor *= 1 - ratio * ratio;
  }
  std::erase_if(weights, [](const kernels::share& part) { return part.factor == 0; });
}

} // namespace

subset_rule::subset_rule(const config::section& keys)
    : subsets_max_(keys.get("max_subsets", config::whole{.min = 1}, 1'000'000)) {}

tensor subset_rule::apply(const row_set& rows, const context& round) const {
  if (round.faulty == 0)
    return mean_of_rows(rows);
  const subset_search search(*this, squared_distances(rows, kernels::precision::full),
                             rows.count() - round.faulty);
  return sum_of(rows, kernels::even_mix(search.best()));
}

std::optional<std::string> subset_rule::objection(int rows, int faulty) const {
  const double subsets = subsets_of(rows, faulty);
  if (subsets <= static_cast<double>(subsets_max_))
    return std::nullopt;
  return fmt::format("would search {:.12g} subsets, but max_subsets is {}", subsets, subsets_max_);
}

double mda_rule::cost(const matrix& /*distances*/, std::span<const int> /*subset*/,
                      double diameter) const {
  return diameter;
}

double smea_rule::cost(const matrix& distances, std::span<const int> subset,
                       double /*diameter*/) const {
  // Two of m rows at a squared distance D give a variance of D/2m or more along the line between.
  const double variance = widest_spread(distances, kernels::even_mix(subset)).variance;
  return 2 * static_cast<double>(subset.size()) * variance;
}

tensor caf_rule::apply(const row_set& rows, const context& round) const {
  if (round.faulty == 0)
    return mean_of_rows(rows);
  const auto distances = squared_distances(rows, kernels::precision::full);
  mix weights(rows.count());
  for (int row = 0; row < rows.count(); ++row)
    weights[row] = {.row = row, .factor = 1};
  mix best;
  double least_variance = infinity;
  // Each pass drops a row, so there are at most 2f.
  while (total_of(weights) > rows.count() - 2 * round.faulty) {
    const auto mean = normalised(weights);
    const auto widest = widest_spread(distances, mean);
    if (widest.variance < least_variance) {
      least_variance = widest.variance;
      best = mean;
    }
    filter(weights, widest.offsets);
  }
  return sum_of(rows, best);
}

} // namespace starling::robust
