#pragma once

#include <cstdint>

#include <starling/kernels/float_bits.hpp>
#include <starling/kernels/scramble.hpp>

// The Count Sketch's maths for one value, which both back ends use.

namespace starling::kernels {

struct hashed_cell {
  uint32_t column;
  uint32_t sign; ///< `sign_bit` or 0.
};

STARLING_HOST_DEVICE inline float with_sign(float value, uint32_t sign) {
  return float_of(bits_of(value) ^ sign);
}

struct sketch_hash {
  static constexpr int rows_max = 16;

  int rows;
  uint32_t columns;
  uint64_t seed;

  /// That of the next index is `scramble_step` more.
  STARLING_HOST_DEVICE uint64_t key_of(int row, uint64_t index) const {
    return seed + ((static_cast<uint64_t>(row) << 40U) + index + 1) * scramble_step;
  }

  STARLING_HOST_DEVICE hashed_cell cell_for(uint64_t key) const {
    const uint64_t hash = scramble(key);
    const auto high = static_cast<uint32_t>(hash >> 32U);
    return {static_cast<uint32_t>((uint64_t{high} * columns) >> 32U), static_cast<uint32_t>(hash)
                                                                          << 31U};
  }

  STARLING_HOST_DEVICE hashed_cell cell_of(int row, uint64_t index) const {
    return cell_for(key_of(row, index));
  }

  /// Of two middle ranks, the lower.
  STARLING_HOST_DEVICE int median_rank() const { return (rows - 1) / 2; }
};

/// By comparisons, since processors differ in the minimum of −0 and +0, and of NaN.
template <class Number>
STARLING_HOST_DEVICE void put_in_order(Number& low, Number& high) {
  const Number first = low;
  const Number second = high;
  low = second < first ? second : first;
  high = first < second ? second : first;
}

} // namespace starling::kernels
