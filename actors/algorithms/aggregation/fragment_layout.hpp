#pragma once

#include <algorithm>
#include <cstddef>

namespace starling {

/// Some neighbouring values of a flat vector.
struct extent {
  size_t first = 0;
  size_t size = 0;

  auto operator<=>(const extent&) const = default;
};

/// Cuts a gradient into buckets, which a backward pass fills one after the other, and each bucket
/// into a fragment for each owner. All cuts are between a codec's blocks, so they change no bit.
class fragment_layout {
public:
  static constexpr size_t buckets_max = 16;
  /// With fewer, the messages would cost more than their overlap saves.
  static constexpr size_t bucket_values_min = size_t{1} << 19U;

  static constexpr size_t share_scale = size_t{1} << 20U;

  fragment_layout(size_t size, size_t block_size, size_t values_min = bucket_values_min)
      : size_(size),
        block_size_(block_size),
        buckets_(std::clamp<size_t>(size / values_min, 1, buckets_max)) {}

  size_t size() const { return size_; }
  size_t buckets() const { return buckets_; }
  extent bucket(size_t index) const { return between(size_, index, index + 1, buckets_); }

  /// Within that bucket: the values between two marks on a scale of `share_scale`. It may be empty.
  extent fragment(size_t bucket_index, size_t from, size_t to) const {
    return between(bucket(bucket_index).size, from, to, share_scale);
  }

private:
  extent between(size_t size, size_t from, size_t to, size_t scale) const {
    const size_t blocks = (size + block_size_ - 1) / block_size_;
    const auto start_of = [&](size_t mark) {
      return std::min(size, blocks * mark / scale * block_size_);
    };
    return {start_of(from), start_of(to) - start_of(from)};
  }

  size_t size_;
  size_t block_size_;
  size_t buckets_;
};

} // namespace starling
