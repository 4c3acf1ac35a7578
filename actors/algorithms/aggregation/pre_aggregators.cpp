#include <algorithm>
#include <cmath>
#include <limits>

#include <starling/actors/algorithms/aggregation/geometry.hpp>
#include <starling/actors/algorithms/aggregation/pre_aggregators.hpp>

namespace starling::robust {
namespace {

row_set clipped(const row_set& rows, std::span<const double> squared_norms, double norm_max) {
  std::vector<double> factors;
  for (const double squared_norm : squared_norms)
    factors.push_back(clipping_factor(squared_norm, norm_max));
  return rows.scaled(factors);
}

} // namespace

row_set nnm::apply(const row_set& rows, const context& round) const {
  std::vector<mix> means;
  for (const auto& distances : squared_distances(rows))
    means.push_back(kernels::even_mix(least(distances, rows.count() - round.faulty)));
  return rows.mixed(means);
}

int nnm::rows_needed(int rows_after, int faulty) const {
  return std::max(rows_after, faulty + 1);
}

bucketing::bucketing(const config::section& keys)
    : size_(static_cast<int>(
          keys.get("bucket_size", config::whole{.min = 1, .max = kernels::rows_max}, 1))) {}

row_set bucketing::apply(const row_set& rows, const context& round) const {
  const auto order = round.draws->permutation(rows.count());
  std::vector<mix> means;
  for (int first = 0; first < rows.count(); first += size_) {
    const auto bucket = std::span(order).subspan(first, std::min(size_, rows.count() - first));
    means.push_back(kernels::even_mix(bucket));
  }
  return rows.mixed(means);
}

int bucketing::rows_needed(int rows_after, int /*faulty*/) const {
  const int64_t needed = int64_t{rows_after - 1} * size_ + 1;
  return static_cast<int>(std::min<int64_t>(needed, std::numeric_limits<int>::max()));
}

clipping::clipping(const config::section& keys)
    : norm_max_(keys.get("max_norm", config::radius{config::non_negative}, {})) {}

row_set clipping::apply(const row_set& rows, const context& /*round*/) const {
  const auto squared_norms = squared_distances_to(rows, mix{});
  return clipped(rows, squared_norms, norm_max_.value_or(median_length(squared_norms)));
}

row_set arc::apply(const row_set& rows, const context& round) const {
  const int count = rows.count();
  const int shortened = 2 * round.faulty * (count - round.faulty) / count;
  const auto squared_norms = squared_distances_to(rows, mix{});
  const int longest_kept = least(squared_norms, count - shortened).back();
  return clipped(rows, squared_norms, std::sqrt(squared_norms[longest_kept]));
}

int arc::rows_needed(int rows_after, int faulty) const {
  return std::max(rows_after, faulty + 1);
}

} // namespace starling::robust
