#pragma once

#include <starling/actors/algorithms/codecs/payload.hpp>
#include <starling/kernels/sketch.hpp>

namespace starling {

/// How vectors of one size travel. It has no state: error feedback is its callers' business.
class codec {
public:
  virtual ~codec() = default;

  /// The payload. If any value is not finite or too large for the codec, that is one which decodes
  /// as `non_finite`: an empty tensor, from all but the plain codec.
  virtual tensor encode(const tensor& values) const = 0;

  /// Checks all of any payload. A dense result is on `where`.
  virtual decoded decode(const tensor& payload, device where) const = 0;

  /// Of a payload: exact, except for top-k.
  virtual size_t usual_bytes() const = 0;
};

using shared_codec = std::shared_ptr<const codec>;

/// Float32, as it is, without a copy.
shared_codec make_plain_codec(size_t size);

/// Every value, in fewer bits.
shared_codec make_rounding_codec(size_t size, kernels::packing form);

/// The k values of the largest magnitude. They always decode to a sparse vector.
shared_codec make_top_k_codec(size_t size, size_t k, kernels::packing values);

/// It decodes to the table: only a sum of many tables is worth reading.
shared_codec make_sketch_codec(kernels::sketch_shape shape);

} // namespace starling
