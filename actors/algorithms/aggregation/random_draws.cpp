#include <algorithm>
#include <cmath>
#include <numbers>
#include <numeric>

#include <starling/actors/algorithms/aggregation/random_draws.hpp>

namespace starling {
namespace {

/// From 24 bits, since a double just below 1 would round up to it.
float uniform_float(random_stream& stream) {
  return static_cast<float>(static_cast<int32_t>(stream.bits() >> 40U)) * 0x1p-24F;
}

} // namespace

std::vector<int> random_draws::permutation(int count) {
  std::vector<int> order(count);
  std::iota(order.begin(), order.end(), 0);
  for (int last = count - 1; last > 0; --last)
    std::swap(order[last], order[stream_.below(last + 1)]);
  return order;
}

tensor random_draws::uniform(size_t size) {
  auto draws = tensor::uninitialized(size);
  std::generate_n(draws.mutable_data(), size, [&] { return uniform_float(stream_); });
  return draws;
}

tensor random_draws::normal(size_t size) {
  auto draws = tensor::uninitialized(size);
  float* values = draws.mutable_data();
  // Box and Muller's transform, which makes two at a time.
  for (size_t i = 0; i < size; i += 2) {
    const float radius = std::sqrt(-2 * std::log(1 - uniform_float(stream_)));
    const float angle = 2 * std::numbers::pi_v<float> * uniform_float(stream_);
    values[i] = radius * std::cos(angle);
    if (i + 1 < size)
      values[i + 1] = radius * std::sin(angle);
  }
  return draws;
}

} // namespace starling
