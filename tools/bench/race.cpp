#include <algorithm>
#include <chrono>

#include <starling/kernels/cuda/backend.hpp>
#include <starling/tools/bench/bench.hpp>

namespace starling::bench {

std::vector<timing> race(const std::vector<contender>& contenders, rounds count) {
  using clock = std::chrono::steady_clock;
  std::vector<timing> results;
  results.reserve(contenders.size());
  for (const auto& next : contenders)
    results.push_back({.name = next.name});
  for (int round = -count.warm_up; round < count.timed; ++round) {
    for (size_t index = 0; index < contenders.size(); ++index) {
      const auto start = clock::now();
      contenders[index].work();
      kernels::cuda::drain();
      const std::chrono::duration<double> took = clock::now() - start;
      if (round >= 0)
        results[index].seconds.push_back(took.count());
    }
  }
  for (auto& result : results)
    std::ranges::sort(result.seconds);
  return results;
}

} // namespace starling::bench
