#include <array>
#include <atomic>
#include <numeric>
#include <vector>

#include <starling/kernels/cpu/backend.hpp>
#include <starling/kernels/cpu/blocks.hpp>
#include <starling/kernels/cpu/targets.hpp>

// Highway compiles this file once for each instruction set.
// clang-format off
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "starling/kernels/cpu/backend.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>
// clang-format on

HWY_BEFORE_NAMESPACE();
namespace starling::kernels::cpu::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

template <class Tag>
struct lanes {
  using vector = hn::Vec<Tag>;

  static HWY_INLINE vector all(float value) { return hn::Set(Tag{}, value); }
  static HWY_INLINE vector load(const float* from) { return hn::LoadU(Tag{}, from); }
  static HWY_INLINE void store(float* to, vector value) { hn::StoreU(value, Tag{}, to); }
  static HWY_INLINE vector sqrt(vector value) { return hn::Sqrt(value); }
};

#undef STARLING_ELEMENT
#define STARLING_ELEMENT HWY_INLINE
#include <starling/kernels/element_math.hpp>

/// Advances `i` by whole vectors of `Tag`, as far as `end` allows.
template <class Tag, class Operation>
HWY_INLINE bool sweep(Tag tag, const Operation& op, size_t& i, size_t end) {
  // 0·x is a zero for a finite x and NaN otherwise, so the bits ORed together tell which were met.
  auto zeros = hn::Zero(tag);
  for (const size_t width = hn::Lanes(tag); i + width <= end; i += width)
    zeros = hn::Or(zeros, hn::Zero(tag) * element(lanes<Tag>{}, op, i));
  return hn::AllTrue(tag, hn::Eq(zeros, hn::Zero(tag)));
}

struct block_runner {
  size_t begin;
  size_t end;

  // `op` is a copy, which no store can alias, so its factors stay in registers.
  template <class Operation>
  HWY_NOINLINE bool operator()(const Operation op) const {
    size_t i = begin;
    const bool vectors_finite = sweep(hn::ScalableTag<float>{}, op, i, end);
    const bool rest_finite = sweep(hn::CappedTag<float, 1>{}, op, i, end);
    return vectors_finite && rest_finite;
  }
};

bool run_block(const operation& work, size_t begin, size_t end) {
  return std::visit(block_runner{.begin = begin, .end = end}, work);
}

double squared_norm_of_block(const float* values, size_t size) {
  // A fixed number of partial sums keeps the order of additions the same for any vector width.
  constexpr size_t width = 16;
  std::array<double, width> sums{};
  size_t i = 0;
  for (; i + width <= size; i += width)
    for (size_t lane = 0; lane < width; ++lane)
      sums[lane] += double{values[i + lane]} * values[i + lane];
  for (; i < size; ++i)
    sums[0] += double{values[i]} * values[i];
  return std::accumulate(sums.begin(), sums.end(), 0.0);
}

const char* target_name() {
  return hwy::TargetName(HWY_TARGET);
}

} // namespace
} // namespace starling::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace starling::kernels::cpu {
namespace {

HWY_EXPORT(run_block);
HWY_EXPORT(squared_norm_of_block);
HWY_EXPORT(target_name);

} // namespace

std::string_view instruction_set() {
  return HWY_DYNAMIC_DISPATCH(target_name)();
}

bool run(const operation& work, size_t begin, size_t end) {
  std::atomic<bool> finite = true;
  for_each_block(end - begin, [&](size_t first, size_t last) {
    if (!HWY_DYNAMIC_DISPATCH(run_block)(work, begin + first, begin + last))
      finite = false;
  });
  return finite;
}

double squared_norm(const float* values, size_t size) {
  std::vector<double> sums(blocks_in(size));
  for_each_block(size, [&](size_t first, size_t last) {
    sums[first / block_size] =
        HWY_DYNAMIC_DISPATCH(squared_norm_of_block)(values + first, last - first);
  });
  return std::accumulate(sums.begin(), sums.end(), 0.0);
}

} // namespace starling::kernels::cpu
#endif
