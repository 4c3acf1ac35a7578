#pragma once

#include <starling/actors/algorithms/codecs/compression.hpp>

namespace starling {

/// How an aggregate travels to replicas that take their own steps. All get the same payload, so a
/// lossy download needs only one residual, which the server keeps.
class aggregate_encoder {
public:
  /// Empty if the download's codec cannot hold the values.
  tensor encode(const decoded& aggregate, const compression& codecs, device where);

private:
  tensor residual_;
};

/// Takes any payload, for an aggregate of `size` values.
decoded decode_aggregate(const tensor& payload, const compression& codecs, size_t size);

} // namespace starling
