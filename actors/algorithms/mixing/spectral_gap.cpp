#include <algorithm>
#include <cmath>
#include <complex>
#include <numbers>
#include <numeric>

#include <starling/actors/algorithms/mixing/topology.hpp>
#include <starling/kernels/random.hpp>

namespace starling::gossip {
namespace {

/// The eigenvectors are waves round the ranks, the same in every step.
double second_eigenvalue_of_circulant(const topology& graph) {
  const int size = graph.size();
  std::vector<double> logs(static_cast<size_t>(size / 2));
  for (int64_t step = 0; step < graph.period(); ++step) {
    const auto edges = graph.out(0, step);
    for (int wave = 1; wave <= size / 2; ++wave) {
      std::complex<double> factor = 1;
      for (const auto& [peer, weight] : edges)
        factor += std::polar(weight, 2 * std::numbers::pi * (wave * peer % size) / size) - weight;
      // A root of what rounding leaves of a zero would be far from it.
      logs[wave - 1] += std::log(std::abs(factor) < 1e-12 ? 0 : std::abs(factor));
    }
  }
  return logs.empty() ? 0 : std::exp(std::ranges::max(logs) / static_cast<double>(graph.period()));
}

/// By how much mixing shrinks values that add up to zero, once the faster modes have died away.
double second_eigenvalue_by_iteration(const topology& graph) {
  constexpr size_t work_max = 200'000'000;
  std::vector<std::vector<edge>> out(static_cast<size_t>(graph.size()));
  size_t edges = out.size();
  for (int rank = 0; rank < graph.size(); ++rank)
    edges += (out[rank] = graph.out(rank, 0)).size();
  const size_t rounds = std::min<size_t>(work_max / edges, 20'000) / 2;
  random_stream draws(0, "spectral gap");
  std::vector<double> values(out.size());
  std::ranges::generate(values, [&] { return draws.normal(); });
  double log_growth = 0;
  for (size_t round = 0; round < 2 * rounds; ++round) {
    auto next = values;
    for (size_t from = 0; from < out.size(); ++from) {
      for (const auto& [to, weight] : out[from]) {
        next[from] -= weight * values[from];
        next[to] += weight * values[from];
      }
    }
    const double mean = std::reduce(next.begin(), next.end()) / graph.size();
    std::ranges::transform(next, next.begin(), [&](double value) { return value - mean; });
    const double norm = std::sqrt(std::inner_product(next.begin(), next.end(), next.begin(), 0.0));
    if (norm < 1e-12)
      return 0;
    log_growth += round >= rounds ? std::log(norm) : 0;
    std::ranges::transform(next, values.begin(), [&](double value) { return value / norm; });
  }
  return std::exp(log_growth / static_cast<double>(rounds));
}

} // namespace

double spectral_gap(const topology& graph) {
  return 1 - (graph.is_circulant() ? second_eigenvalue_of_circulant(graph)
                                   : second_eigenvalue_by_iteration(graph));
}

} // namespace starling::gossip
