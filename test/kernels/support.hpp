#pragma once

#include <vector>

#include <hwy/highway.h>

#include <starling/kernels/cpu/backend.hpp>
#include <starling/kernels/random.hpp>
#include <starling/kernels/tensor.hpp>
#include <starling/test/support/catch.hpp>

// Declared here, since clang-tidy cannot read GCC's omp.h.
extern "C" void omp_set_num_threads(int threads) noexcept;

namespace starling::test {

using floats = std::vector<float>;
using doubles = std::vector<double>;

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

} // namespace starling::test
