#include <starling/actors/algorithms/codecs/aggregate_codec.hpp>

namespace starling {

tensor aggregate_encoder::encode(const decoded& aggregate, const compression& codecs,
                                 device where) {
  if (!codecs.download) {
    // A sparse value takes 5 bytes or more, and a dense one 4.
    const auto& sparse = aggregate.sparse;
    return sparse && 2 * sparse->indices.size() < sparse->size ? encode_sparse(*sparse, {})
                                                               : aggregate.to_dense(where);
  }
  const auto wanted = residual_.empty() ? aggregate.to_dense(where) : aggregate.added_to(residual_);
  auto payload = codecs.download->encode(wanted);
  residual_ =
      payload.empty() ? tensor() : codecs.download->decode(payload, where).added_to(wanted, -1);
  return payload;
}

decoded decode_aggregate(const tensor& payload, const compression& codecs, size_t size) {
  if (codecs.download && (payload.type() != dtype::float32 || payload.size() != size))
    return codecs.download->decode(payload, {});
  if (payload.type() != dtype::float32)
    return decode_sparse(payload, size, size);
  return {.result = payload.size() == size ? outcome::accepted : outcome::malformed,
          .dense = payload};
}

} // namespace starling
