#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include <starling/kernels/tensor.hpp>

// Float32 values to and from fewer bits. The bytes are in host memory, at any alignment, and are a
// wire format: little-endian, and the same from every device and instruction set.

namespace starling::kernels {

enum class number_type : uint8_t {
  float32,
  bf16, ///< Rounded to nearest even, as is the next.
  fp16,
  /// A float32 scale s = max|x|/127 for each block, then a byte for each value: x/s, rounded to
  /// nearest even and kept within ±127, or 0 if s is.
  int8,
  /// A float32 scale mean|x| for each part, then a bit for each value, lowest first and running on
  /// across parts, which is set if the value is below zero. Spare bits are clear.
  sign,
  /// As int8, within ±7, with two values in a byte and the first in its lower half. A spare half is
  /// clear.
  int4,
};

struct packing {
  number_type type = number_type::float32;
  size_t block_size = 256;   ///< For int8 and, if even, int4. The last block may be shorter.
  std::vector<size_t> parts; ///< For sign: sizes that cover the values. None stands for one part.

  size_t bytes_for(size_t size) const;
  /// Of those, how many are scales, which come first.
  size_t scale_bytes_for(size_t size) const;
};

/// `out` has `bytes_for` the values. Returns false, with any bytes in `out`, if a value is not
/// finite or would not be once it is unpacked.
bool pack(const tensor& values, const packing& form, std::span<uint8_t> out);

/// Error feedback: `values` + `factor`·`residual` is packed, and `left` becomes what that has lost.
struct feedback {
  tensor residual; ///< Empty for zeros.
  float factor = 1;
  tensor left; ///< On the host, one that is given is written in place.
};

/// As `pack`. On the host it takes one pass over memory. The type is not `sign`.
bool pack(const tensor& values, const packing& form, std::span<uint8_t> out, feedback& error);

/// Fills `values`, on its device, from any `bytes_for` its size. Returns whether the bytes were
/// sound: all values and scales finite, and no scale below zero, and no int4 code that `pack` never
/// makes.
bool unpack(std::span<const uint8_t> bytes, const packing& form, tensor& values);

} // namespace starling::kernels
