#include <algorithm>
#include <cmath>
#include <numeric>

#include <starling/actors/algorithms/aggregation/geometry.hpp>

namespace starling::robust {

std::vector<int> least(std::span<const double> scores, int count) {
  std::vector<int> places(scores.size());
  std::iota(places.begin(), places.end(), 0);
  std::ranges::sort(places, {}, [&](int place) { return std::pair(scores[place], place); });
  places.resize(count);
  return places;
}

double median_length(std::span<const double> squared_lengths) {
  const int half = static_cast<int>(squared_lengths.size() + 1) / 2;
  return std::sqrt(squared_lengths[least(squared_lengths, half).back()]);
}

double clipping_factor(double squared_norm, double norm_max) {
  const double norm = std::sqrt(squared_norm);
  return norm > norm_max ? norm_max / norm : 1;
}

} // namespace starling::robust
