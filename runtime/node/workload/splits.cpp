#include <algorithm>
#include <cmath>

#include <starling/kernels/random.hpp>
#include <starling/runtime/node/workload/splits.hpp>

namespace starling {
namespace {

/// This many draws take about a second.
constexpr int64_t gamma_draws_max = 5'000'000;

/// The logarithm of a draw from Gamma(shape), which for a small shape would itself underflow. The
/// method is Marsaglia and Tsang's; the standard library's draws differ between its makers.
double log_gamma_draw(double shape, random_stream& draws) {
  const auto log_uniform = [&] { return std::log(1 - draws.uniform()); };
  const double d = shape + 1 - 1.0 / 3;
  while (true) {
    const double normal = draws.normal();
    const double v = std::pow(1 + normal / std::sqrt(9 * d), 3);
    if (v > 0 && log_uniform() < normal * normal / 2 + d - d * v + d * std::log(v))
      return std::log(d * v) + log_uniform() / shape;
  }
}

/// Where each worker's part of `size` rows ends.
std::vector<int64_t> cuts_of(int64_t size, int workers, double alpha, random_stream& draws) {
  std::vector<double> shares(static_cast<size_t>(workers));
  std::ranges::generate(shares, [&] { return log_gamma_draw(alpha, draws); });
  const double largest = std::ranges::max(shares);
  for (double total = 0; double& share : shares)
    share = total += std::exp(share - largest);
  std::vector<int64_t> cuts(shares.size());
  std::ranges::transform(shares, cuts.begin(), [&](double so_far) {
    return std::llround(so_far / shares.back() * static_cast<double>(size));
  });
  return cuts;
}

std::vector<std::vector<int64_t>> shuffled_classes(const dataset& data, random_stream& draws) {
  std::vector<std::vector<int64_t>> classes(static_cast<size_t>(data.classes));
  for (int64_t row = 0; row < data.train.size(); ++row) {
    auto& rows = classes.at(static_cast<size_t>(data.train.targets[row]));
    rows.push_back(row);
    std::swap(rows.back(), rows[draws.below(rows.size())]);
  }
  return classes;
}

} // namespace

std::optional<std::vector<std::vector<int64_t>>> dirichlet_split(const dataset& data, int workers,
                                                                 double alpha, int64_t rows_min,
                                                                 uint64_t seed) {
  random_stream draws(seed, "dirichlet");
  const auto classes = shuffled_classes(data, draws);
  for (int64_t drawn = 0; drawn < gamma_draws_max; drawn += workers * data.classes) {
    std::vector<std::vector<int64_t>> cuts;
    std::vector<int64_t> ends(static_cast<size_t>(workers));
    for (const auto& rows : classes)
      std::ranges::transform(cuts.emplace_back(cuts_of(std::ssize(rows), workers, alpha, draws)),
                             ends, ends.begin(), std::plus{});
    std::adjacent_difference(ends.begin(), ends.end(), ends.begin());
    if (std::ranges::min(ends) < rows_min)
      continue;
    std::vector<std::vector<int64_t>> shards(ends.size());
    for (size_t label = 0; label < classes.size(); ++label)
      for (size_t rank = 0; rank < shards.size(); ++rank)
        shards[rank].insert(shards[rank].end(),
                            classes[label].begin() + (rank > 0 ? cuts[label][rank - 1] : 0),
                            classes[label].begin() + cuts[label][rank]);
    return shards;
  }
  return std::nullopt;
}

std::optional<std::vector<std::vector<int64_t>>> class_split(const dataset& data, int workers) {
  if (workers < 2 || workers % data.classes != 0)
    return std::nullopt;
  const int64_t runs = workers / data.classes;
  std::vector<int64_t> sizes(static_cast<size_t>(data.classes));
  for (const float label : data.train.targets)
    ++sizes.at(static_cast<size_t>(label));
  if (std::ranges::min(sizes) < runs)
    return std::nullopt;
  std::vector<std::vector<int64_t>> shards(static_cast<size_t>(workers));
  std::vector<int64_t> dealt(sizes.size());
  for (int64_t row = 0; row < data.train.size(); ++row) {
    const auto label = static_cast<int64_t>(data.train.targets[row]);
    const int64_t run = std::min(runs - 1, dealt[label]++ / (sizes[label] / runs));
    shards[label * runs + run].push_back(row);
  }
  return shards;
}

} // namespace starling
