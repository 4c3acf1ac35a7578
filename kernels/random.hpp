#pragma once

#include <cmath>
#include <cstdint>
#include <numbers>
#include <string_view>

#include <starling/kernels/scramble.hpp>

namespace starling {

/// Random numbers that depend only on the run's seed, a purpose and an index, such as a rank or an
/// epoch. No draw then depends on which thread ran first, or on the standard library's version.
class random_stream {
public:
  random_stream(uint64_t seed, std::string_view purpose, uint64_t index = 0) : state_(seed) {
    for (const char letter : purpose)
      state_ = bits() ^ static_cast<unsigned char>(letter);
    state_ = scramble(bits() ^ index);
  }

  uint64_t bits() { return scramble(state_ += scramble_step); }

  /// Uniform in [low, high).
  double uniform(double low = 0, double high = 1) {
    return low + (high - low) * static_cast<double>(bits() >> 11U) * 0x1p-53;
  }

  /// Standard normal, by the Box-Muller transform.
  double normal() {
    const double radius = std::sqrt(-2 * std::log(1 - uniform()));
    return radius * std::cos(2 * std::numbers::pi * uniform());
  }

  /// Uniform in 0..count-1.
  template <class Integer>
  Integer below(Integer count) {
    return static_cast<Integer>(uniform() * static_cast<double>(count));
  }

private:
  uint64_t state_;
};

} // namespace starling
