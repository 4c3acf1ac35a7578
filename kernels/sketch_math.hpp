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

  STARLING_HOST_DEVICE hashed_cell cell_of(int row, uint64_t index) const {
    const uint64_t draw = (static_cast<uint64_t>(row) << 40U) + index + 1;
    const uint64_t hash = scramble(seed + draw * scramble_step);
    return {static_cast<uint32_t>(((hash >> 32U) * columns) >> 32U), static_cast<uint32_t>(hash)
                                                                         << 31U};
  }

  /// Of two middle ranks, the lower.
  STARLING_HOST_DEVICE int median_rank() const { return (rows - 1) / 2; }
};

/// By one comparison, since processors differ in the minimum of −0 and +0, and of NaN.
template <class Number>
STARLING_HOST_DEVICE void put_in_order(Number& low, Number& high) {
  const Number first = low;
  const Number second = high;
  low = second < first ? second : first;
  high = second < first ? first : second;
}

} // namespace starling::kernels
