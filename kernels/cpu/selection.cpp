#include <algorithm>
#include <array>
#include <atomic>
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
