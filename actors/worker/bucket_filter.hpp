#pragma once

#include <starling/actors/algorithms/codecs/fragment_codec.hpp>
#include <starling/actors/algorithms/codecs/gradient_filter.hpp>
#include <starling/actors/algorithms/optimizers/contribution.hpp>

namespace starling {

/// Filters one gradient bucket by bucket. Without clipping, that gives the bits that the whole
/// would, so it keeps the results, and the whole need not be filtered again.
class bucket_filter {
public:
  /// Returns the bucket's payload.
  tensor add(const config::worker_table& keys, const compression::settings& compressed,
             const carry& before, const early_bucket& bucket, extent place) {
    const auto part_of = [&](const tensor& whole) {
      return whole.empty() ? whole : whole.part(place.first, place.size);
    };
    const size_t size = bucket.gradient.size();
    const gradient_filter filter(keys, compressed, place.size);
    if (filter.packs_in_one_pass() && whole_.after.residual.empty() &&
        !bucket.gradient.where().is_cuda())
      whole_.after.residual = tensor::uninitialized(size);
    auto [payload, after] =
        filter.apply({part_of(before.momentum), part_of(before.residual), before.examples},
                     {.gradient = part_of(bucket.gradient),
                      .examples = bucket.examples,
                      .room = part_of(whole_.after.residual)});
    const fragment_codec codec(compressed.keys.kind, compressed.keys.block_size);
    // A GPU's passes are cheap, and the plain codec has none.
    if (bucket.gradient.where().is_cuda() || codec.is_exact() || payload.empty())
      return payload;
    const fragment_codec plain(config::codec_kind::none, 1);
    codec.put_part(whole_.payload, size, place, payload);
    if (!after.momentum.empty())
      plain.put_part(whole_.after.momentum, size, place, after.momentum);
    whole_.after.examples = after.examples;
    examples_ = bucket.examples;
    covered_ += place.size;
    return payload;
  }

  /// If it has had every bucket of this gradient, once.
  std::optional<gradient_filter::result> result_for(const contribution& whole) const {
    const bool is_it = whole.is_as_announced && whole.examples == examples_ && covered_ > 0 &&
                       covered_ == whole.gradient.size();
    return is_it ? std::optional(whole_) : std::nullopt;
  }

private:
  gradient_filter::result whole_;
  int64_t examples_ = 0;
  size_t covered_ = 0;
};

} // namespace starling
