#include <algorithm>
#include <array>
#include <atomic>
#include <cstring>
#include <vector>

#include <starling/kernels/cpu/blocks.hpp>
#include <starling/kernels/cpu/selection.hpp>
#include <starling/kernels/cpu/targets.hpp>
#include <starling/kernels/float_bits.hpp>

// Highway compiles this file once for each instruction set, as it does backend.cpp.
// clang-format off
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "starling/kernels/cpu/selection.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>
// clang-format on

HWY_BEFORE_NAMESPACE();
namespace starling::kernels::cpu::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

#include <starling/kernels/cpu/marks.hpp>

template <class Tag>
HWY_INLINE auto load_bits(Tag tag, const float* from) {
  return hn::BitCast(tag, hn::LoadU(hn::Rebind<float, Tag>{}, from));
}

struct is_above {
  const float* values;
  int32_t magnitude;

  template <class Tag>
  HWY_INLINE auto operator()(Tag tag, size_t i) const {
    return hn::Gt(hn::And(load_bits(tag, values + i), hn::Set(tag, INT32_MAX)),
                  hn::Set(tag, magnitude));
  }
};

struct is_changed {
  const float* before;
  const float* after;

  template <class Tag>
  HWY_INLINE auto operator()(Tag tag, size_t i) const {
    return hn::Not(hn::Eq(load_bits(tag, before + i), load_bits(tag, after + i)));
  }
};

/// Appends the `count` values that are marked, where the first mark is that of values[first].
void append_marked(const block_marks& marks, size_t count, const float* values, size_t first,
                   sparse_vector& out) {
  size_t next = out.indices.size();
  const size_t end = next + count;
  out.indices.resize(end);
  out.values.resize(end);
  for (size_t word = 0; next < end; ++word) {
    for (uint64_t bits = marks[word]; bits != 0; bits &= bits - 1) {
      const size_t index = first + word * word_bits + hwy::Num0BitsBelowLS1Bit_Nonzero64(bits);
      out.indices[next] = static_cast<uint32_t>(index);
      out.values[next++] = values[index];
    }
  }
}

void append_above(const float* values, size_t first, size_t last, uint32_t magnitude,
                  sparse_vector& out) {
  block_marks marks;
  const is_above test{.values = values + first, .magnitude = static_cast<int32_t>(magnitude)};
  append_marked(marks, mark<int32_t>(test, last - first, marks), values, first, out);
}

/// Returns how many values changed, and appends them unless that is more than `room`.
size_t append_changed(const float* before, const float* after, size_t first, size_t last,
                      size_t room, sparse_vector& out) {
  block_marks marks;
  const is_changed test{.before = before + first, .after = after + first};
  const size_t count = mark<int32_t>(test, last - first, marks);
  if (count <= room)
    append_marked(marks, count, after, first, out);
  return count;
}

HWY_INLINE uint32_t count_from(const int32_t* magnitudes, size_t size, int32_t least) {
  const hn::ScalableTag<int32_t> tag;
  auto counts = hn::Zero(tag);
  for (size_t i = 0; i < size; i += hn::Lanes(tag))
    counts = hn::Sub(counts, hn::VecFromMask(tag, hn::Gt(hn::LoadU(tag, magnitudes + i),
                                                         hn::Set(tag, least - 1))));
  return static_cast<uint32_t>(hn::GetLane(hn::SumOfLanes(tag, counts)));
}

/// A magnitude that at least k reach: exactly k, or else the highest with no bit below `last_bit`.
/// `magnitudes` is filled up to whole vectors with negative numbers.
HWY_INLINE int32_t reached_by(const int32_t* magnitudes, size_t size, uint32_t k,
                              uint32_t last_bit) {
  uint32_t limit = 0;
  for (uint32_t bit = sign_bit >> 1U; bit >= last_bit; bit >>= 1U) {
    const uint32_t count = count_from(magnitudes, size, static_cast<int32_t>(limit | bit));
    limit |= count >= k ? bit : 0;
    if (count == k)
      break;
  }
  return static_cast<int32_t>(limit);
}

/// A magnitude that not many more than k of a chunk's values reach, if it is cheap to find one.
/// It is the k-th largest of the maxima of some groups, each of which has a value that reaches it.
HWY_INLINE int32_t cheap_limit(const float* tile, uint32_t size, uint32_t k) {
  // An odd number of vectors, so that a group has neither one row nor one column.
  const size_t groups = (k * size_t{3} / 16 | 1U) * 16;
  if (2 * groups > size)
    return 0;
  const hn::CappedTag<int32_t, 16> tag;
  std::array<int32_t, chunk::size_max / 2 + word_bits> maxima;
  for (size_t group = 0; group < groups; group += hn::Lanes(tag)) {
    auto most = hn::Zero(tag);
    for (size_t i = group; i + hn::Lanes(tag) <= size; i += groups)
      most = hn::Max(most, hn::And(load_bits(tag, tile + i), hn::Set(tag, INT32_MAX)));
    hn::StoreU(most, tag, &maxima[group]);
  }
  std::fill_n(&maxima[groups], word_bits, -1);
  return reached_by(maxima.data(), groups, k, 1U << 19U);
}

constexpr size_t usual_columns = 64;

HWY_INLINE void gather_chunk(const float* values, const chunk& own, float* tile) {
  if (own.columns == own.row_size) {
    std::copy_n(values + own.first, own.size(), tile);
    return;
  }
  for (uint32_t row = 0; row < own.rows; ++row, tile += own.columns) {
    const float* from = values + own.first + row * own.row_size;
    if (own.columns == usual_columns) // A fixed size needs no call.
      std::memcpy(tile, from, usual_columns * sizeof(float));
    else
      std::copy_n(from, own.columns, tile);
  }
}

/// A row of the next chunk to the right. Hardware would not fetch ahead along so many short rows.
HWY_INLINE void prefetch_row(const float* values, const chunk& own, size_t row) {
  constexpr size_t line = 16;
  for (size_t ahead = usual_columns; ahead < 2 * usual_columns; ahead += line)
    __builtin_prefetch(values + own.first + row * own.row_size + ahead, 0, 2);
}

void top_k_of_chunk(const float* values, const chunk& own, uint16_t* places, float* top) {
  std::array<float, chunk::size_max> tile;
  gather_chunk(values, own, tile.data());
  block_marks marks;
  const is_above test{tile.data(), cheap_limit(tile.data(), own.size(), own.k) - 1};
  const size_t count = mark<int32_t>(test, own.size(), marks);
  std::array<uint16_t, chunk::size_max> candidates;
  std::array<int32_t, chunk::size_max + word_bits> magnitudes;
  for (size_t word = 0, next = 0; next < count; ++word) {
    prefetch_row(values, own, word); // Here, it overlaps with work that needs no memory.
    for (uint64_t bits = marks[word]; bits != 0; bits &= bits - 1, ++next) {
      const size_t place = word * word_bits + hwy::Num0BitsBelowLS1Bit_Nonzero64(bits);
      candidates[next] = static_cast<uint16_t>(place);
      magnitudes[next] = static_cast<int32_t>(magnitude_of(tile[place]));
    }
  }
  std::fill_n(&magnitudes[count], word_bits, -1);
  const int32_t limit = reached_by(magnitudes.data(), count, own.k, 1);
  uint32_t ties =
      own.k - (limit == INT32_MAX ? 0 : count_from(magnitudes.data(), count, limit + 1));
  for (size_t next = 0, kept = 0; kept < own.k; ++next) {
    places[kept] = candidates[next];
    top[kept] = tile[candidates[next]];
    const bool is_tie = magnitudes[next] == limit && ties > 0;
    ties -= is_tie ? 1 : 0;
    kept += magnitudes[next] > limit || is_tie ? 1 : 0;
  }
}

uint32_t count_in_block(const float* values, size_t size, uint32_t magnitude) {
  uint32_t count = 0;
  // Magnitudes have 31 bits, so the difference wraps around just if the value's is larger.
#pragma GCC unroll 4
  for (size_t i = 0; i < size; ++i)
    count += (magnitude - magnitude_of(values[i])) >> 31U;
  return count;
}

} // namespace
} // namespace starling::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace starling::kernels::cpu {
namespace {

HWY_EXPORT(append_above);
HWY_EXPORT(append_changed);
HWY_EXPORT(count_in_block);
HWY_EXPORT(top_k_of_chunk);

sparse_vector joined(const std::vector<sparse_vector>& blocks, size_t size) {
  size_t count = 0;
  for (const auto& block : blocks)
    count += block.indices.size();
  sparse_vector all{.size = size};
  all.indices.reserve(count);
  all.values.reserve(count);
  for (const auto& block : blocks) {
    all.indices.insert(all.indices.end(), block.indices.begin(), block.indices.end());
    all.values.insert(all.values.end(), block.values.begin(), block.values.end());
  }
  return all;
}

} // namespace

size_t count_above(std::span<const float> values, uint32_t magnitude) {
  std::atomic<size_t> count = 0;
  for_each_block(values.size(), [&](size_t first, size_t last) {
    count += HWY_DYNAMIC_DISPATCH(count_in_block)(&values[first], last - first, magnitude);
  });
  return count;
}

sparse_vector entries_within(std::span<const float> values, cutoff limit) {
  std::vector<sparse_vector> blocks(blocks_in(values.size()));
  for_each_block(values.size(), [&](size_t first, size_t last) {
    const size_t ties_end = std::clamp(limit.ties_end, first, last);
    auto& out = blocks[first / block_size];
    HWY_DYNAMIC_DISPATCH(append_above)(values.data(), first, ties_end, limit.magnitude - 1, out);
    HWY_DYNAMIC_DISPATCH(append_above)(values.data(), ties_end, last, limit.magnitude, out);
  });
  return joined(blocks, values.size());
}

void top_k_of_chunks(std::span<const float> values, std::span<const chunk> chunks,
                     chunk_tops& tops) {
  for_each_block(chunks.size() * chunk::size_max, [&](size_t first, size_t last) {
    for (const auto& own :
         chunks.subspan(first / chunk::size_max, (last - first) / chunk::size_max))
      HWY_DYNAMIC_DISPATCH(top_k_of_chunk)(values.data(), own, &tops.places[own.first_result],
                                           &tops.values[own.first_result]);
  });
}

std::optional<sparse_vector> changes(std::span<const float> before, std::span<const float> after,
                                     size_t count_max) {
  std::vector<sparse_vector> blocks(blocks_in(after.size()));
  std::atomic<size_t> count = 0;
  for_each_block(after.size(), [&](size_t first, size_t last) {
    if (const size_t found = count; found <= count_max)
      count += HWY_DYNAMIC_DISPATCH(append_changed)(before.data(), after.data(), first, last,
                                                    count_max - found, blocks[first / block_size]);
  });
  if (count > count_max)
    return std::nullopt;
  return joined(blocks, after.size());
}

} // namespace starling::kernels::cpu
#endif
