#pragma once

#include <cstddef>
#include <cstdint>
#include <variant>
#include <vector>

#include <starling/kernels/float_bits.hpp>

// The formats of packing.hpp as each back end takes them, with the maths for one value. It has no
// branches, so that loops over it vectorise, and does its own rounding, since some of Highway's
// conversions truncate.

namespace starling::kernels {

/// In this format and the next two, each value has a `code` of its own. Magnitudes from
/// `overflow` on have no finite one.
struct float32_format {
  using code = uint32_t;
  static constexpr uint32_t overflow = infinite_magnitude;

  STARLING_HOST_DEVICE static code encode(float value) { return bits_of(value); }
  STARLING_HOST_DEVICE static float decode(code bits) { return float_of(bits); }
};

/// bits / 2^places, rounded to nearest even.
STARLING_HOST_DEVICE inline uint32_t rounded_shift(uint32_t bits, uint32_t places) {
  return (bits + (1U << (places - 1)) - 1 + ((bits >> places) & 1U)) >> places;
}

struct bf16_format {
  using code = uint16_t;
  static constexpr uint32_t overflow = 0x7F7F8000;

  STARLING_HOST_DEVICE static code encode(float value) {
    return static_cast<code>(rounded_shift(bits_of(value), 16));
  }
  STARLING_HOST_DEVICE static float decode(code bits) { return float_of(uint32_t{bits} << 16U); }
};

struct fp16_format {
  using code = uint16_t;
  static constexpr uint32_t overflow = 0x477FF000; // 65,520
  static constexpr uint32_t bias_gap = (127U - 15U) << 23U;

  STARLING_HOST_DEVICE static code encode(float value) {
    const uint32_t magnitude = magnitude_of(value);
    const uint32_t normal = rounded_shift(magnitude - bias_gap, 13);
    // Floats from 0.5 on are as far apart as subnormal codes, so the addition does the rounding.
    const uint32_t subnormal = bits_of(float_of(magnitude) + 0.5F) - bits_of(0.5F);
    const uint32_t sign = (bits_of(value) & sign_bit) >> 16U;
    return static_cast<code>(sign | (float_of(magnitude) < 0x1p-14F ? subnormal : normal));
  }

  STARLING_HOST_DEVICE static float decode(code bits) {
    const uint32_t magnitude = (bits & 0x7FFFU) << 13U;
    const uint32_t normal = magnitude + (magnitude < (31U << 23U) ? bias_gap : 2 * bias_gap);
    const uint32_t subnormal = bits_of(float_of(normal + (1U << 23U)) - 0x1p-14F);
    const uint32_t sign = (uint32_t{bits} << 16U) & sign_bit;
    return float_of(sign | (magnitude < (1U << 23U) ? subnormal : normal));
  }
};

/// Whole numbers of so many bits, in two's complement, times a scale for each block.
template <unsigned Bits>
struct scaled_format {
  static constexpr size_t values_per_byte = 8 / Bits;
  static constexpr float steps_max = (1U << (Bits - 1)) - 1;

  size_t block_size; ///< A multiple of `values_per_byte`.

  STARLING_HOST_DEVICE static size_t bytes_for(size_t size) {
    return (size + values_per_byte - 1) / values_per_byte;
  }

  /// How many blocks start before that index.
  STARLING_HOST_DEVICE size_t blocks_before(size_t index) const {
    return index == 0 ? 0 : (index - 1) / block_size + 1;
  }

  STARLING_HOST_DEVICE static float scale_for(uint32_t largest_magnitude) {
    return float_of(largest_magnitude) / steps_max;
  }

  /// Whether all values of the block are finite, and will be when they are decoded.
  STARLING_HOST_DEVICE static bool is_usable(float scale) {
    return magnitude_of(scale * steps_max) < infinite_magnitude;
  }

  /// The byte for `count` values, the first in its lowest bits.
  STARLING_HOST_DEVICE static uint8_t encode(const float* values, size_t count, float scale) {
    uint32_t byte = 0;
    for (size_t place = 0; place < count; ++place) {
      // Not by the reciprocal, which rounds otherwise, and overflows for a tiny scale.
      float steps = values[place] / (scale == 0 ? 1 : scale);
      steps = steps < steps_max ? steps : steps_max;
      steps = steps > -steps_max ? steps : -steps_max;
      // Floats of this size are whole numbers: the sum is rounded, and ends in two's complement.
      byte |= (bits_of(steps + 0x1.8p23F) & ((1U << Bits) - 1)) << (Bits * place);
    }
    return static_cast<uint8_t>(byte);
  }

  STARLING_HOST_DEVICE static float decode(uint8_t byte, size_t place, float scale) {
    constexpr uint32_t sign = 1U << (Bits - 1);
    const uint32_t code = (uint32_t{byte} >> (Bits * place)) & (2 * sign - 1);
    return scale * static_cast<float>(static_cast<int>(code ^ sign) - static_cast<int>(sign));
  }
};

using int8_format = scaled_format<8>;
using int4_format = scaled_format<4>;

struct sign_format {
  std::vector<size_t> starts; ///< Part p has the values starts[p]..starts[p+1]-1.

  size_t parts() const { return starts.size() - 1; }

  float scale_for(size_t part, double magnitude_sum) const {
    const size_t size = starts[part + 1] - starts[part];
    return size == 0 ? 0 : static_cast<float>(magnitude_sum / static_cast<double>(size));
  }

  STARLING_HOST_DEVICE static float decode(const uint8_t* bits, size_t index, float scale) {
    return ((bits[index / 8] >> (index % 8)) & 1U) != 0 ? -scale : scale;
  }
};

using number_format =
    std::variant<float32_format, bf16_format, fp16_format, int8_format, int4_format, sign_format>;

} // namespace starling::kernels
