#pragma once

#include <starling/actors/algorithms/aggregation/fragment_layout.hpp>
#include <starling/actors/algorithms/codecs/payload.hpp>
#include <starling/config/compression.hpp>

namespace starling {

/// A codec whose payloads can be cut between blocks, and are then those of the parts.
class fragment_codec {
public:
  static bool exists_for(config::codec_kind kind);

  fragment_codec(config::codec_kind kind, size_t block_size);

  const kernels::packing& form() const { return form_; }
  bool is_exact() const { return form_.type == kernels::number_type::float32; }

  /// Empty if the codec cannot hold the values. Only a lossy one takes feedback.
  tensor encode(const tensor& values, kernels::feedback* error = nullptr) const;

  /// In host memory. Empty unless the payload is of that size. An exact one may not be finite.
  tensor decode(const tensor& payload, size_t size) const;

  /// The same into a part of a tensor on the host. Returns whether the payload fits it.
  bool decode_into(const tensor& payload, tensor part) const;

  /// From the payload of `size` values. A payload that is empty has empty parts.
  tensor part_of(const tensor& payload, size_t size, extent part) const;

  /// The inverse, in host memory. It makes `whole` if that is empty.
  void put_part(tensor& whole, size_t size, extent place, const tensor& part) const;

  bool is_finite(const tensor& payload) const;

private:
  kernels::packing form_;
};

} // namespace starling
