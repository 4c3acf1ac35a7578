#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <limits>
#include <vector>

#include <hwy/highway.h>

#include <starling/kernels/cpu/backend.hpp>
#include <starling/kernels/random.hpp>
#include <starling/kernels/tensor.hpp>
#include <starling/test/support/catch.hpp>

// Declared here, since clang-tidy cannot read GCC's omp.h.
extern "C" int omp_get_max_threads() noexcept;
extern "C" void omp_set_num_threads(int threads) noexcept;

namespace starling::test {

using floats = std::vector<float>;
using doubles = std::vector<double>;

constexpr float infinity = std::numeric_limits<float>::infinity();
constexpr float not_a_number = std::numeric_limits<float>::quiet_NaN();
// Around each vector width, the block size, and the size from which threads are used.
constexpr std::array<size_t, 11> odd_sizes{1, 2, 3, 7, 15, 16, 17, 33, 1001, 65'537, 1'100'003};

inline floats random_values(size_t size, uint64_t index, double low = -1) {
  random_stream draws(1, "kernels", index);
  floats values(size);
  for (float& value : values)
    value = static_cast<float>(draws.uniform(low, 1));
  return values;
}

inline tensor on(device where, const floats& values) {
  return tensor::of(values).to(where);
}

inline floats fetched(const tensor& values) {
  const auto host = values.to({});
  return {host.values().begin(), host.values().end()};
}

/// For comparisons that tell −0 from +0, and in which a NaN equals itself.
inline std::vector<uint32_t> bit_patterns(const floats& values) {
  std::vector<uint32_t> patterns(values.size());
  std::ranges::transform(values, patterns.begin(),
                         [](float value) { return std::bit_cast<uint32_t>(value); });
  return patterns;
}

/// Calls `check` with each instruction set that this processor has.
template <class Check>
void for_each_instruction_set(Check check) {
  for (const int64_t target : hwy::SupportedAndGeneratedTargets()) {
    hwy::SetSupportedTargetsForTest(target);
    hwy::GetChosenTarget().Update(target);
    INFO(hwy::TargetName(target));
    REQUIRE(kernels::cpu::instruction_set() == hwy::TargetName(target));
    check();
  }
  hwy::SetSupportedTargetsForTest(0);
  hwy::GetChosenTarget().Update(hwy::SupportedTargets());
}

/// Calls `check` once for a GPU. For the CPU, it is with each instruction set, and with one and
/// three threads by turns.
template <class Check>
void for_each_variant(device where, Check check) {
  if (where.is_cuda()) {
    check();
    return;
  }
  const int usual = omp_get_max_threads();
  int turn = 0;
  for_each_instruction_set([&] {
    omp_set_num_threads(turn++ % 2 == 0 ? 3 : 1);
    check();
  });
  omp_set_num_threads(usual);
}

} // namespace starling::test
