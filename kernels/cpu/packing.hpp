#pragma once

#include <starling/kernels/number_formats.hpp>

// The CPU back end's packing, under the terms of backend.hpp.

namespace starling::kernels::cpu {

/// As `kernels::feedback`. There is none if `left` is null.
struct feedback {
  const float* residual = nullptr;
  float factor = 1;
  float* left = nullptr;
};

/// Returns whether all values will be finite when they are unpacked.
bool pack(const number_format& format, const float* values, size_t size, uint8_t* out,
          feedback error = {});

/// Returns whether all values are finite, given that the scales are.
bool unpack(const number_format& format, const uint8_t* bytes, float* out, size_t size);

} // namespace starling::kernels::cpu
