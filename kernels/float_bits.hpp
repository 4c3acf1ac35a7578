#pragma once

#include <cstdint>
#include <cstring>

#include <starling/kernels/host_device.hpp>

namespace starling::kernels {

constexpr uint32_t sign_bit = 1U << 31U;
constexpr uint32_t infinite_magnitude = 0x7F800000;

STARLING_HOST_DEVICE inline uint32_t bits_of(float value) {
  uint32_t bits = 0;
  memcpy(&bits, &value, sizeof(bits));
  return bits;
}

STARLING_HOST_DEVICE inline float float_of(uint32_t bits) {
  float value = 0;
  memcpy(&value, &bits, sizeof(value));
  return value;
}

/// The bits of |value|. They are in the order of the magnitudes, with NaN above infinity.
STARLING_HOST_DEVICE inline uint32_t magnitude_of(float value) {
  return bits_of(value) & ~sign_bit;
}

} // namespace starling::kernels
