#pragma once

#include <cstdint>

#include <starling/kernels/host_device.hpp>

namespace starling {

/// What SplitMix64 adds to its state for each draw.
constexpr uint64_t scramble_step = 0x9E3779B97F4A7C15U;

/// SplitMix64's finaliser: a bijection in which each input bit affects every output bit.
STARLING_HOST_DEVICE constexpr uint64_t scramble(uint64_t bits) {
  bits = (bits ^ (bits >> 30U)) * 0xBF58476D1CE4E5B9U;
  bits = (bits ^ (bits >> 27U)) * 0x94D049BB133111EBU;
  return bits ^ (bits >> 31U);
}

} // namespace starling
