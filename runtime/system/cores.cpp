#include <algorithm>
#include <array>
#include <cstdlib>

#include <sched.h>

#include <starling/config/text.hpp>
#include <starling/runtime/system/cgroups.hpp>
#include <starling/runtime/system/cores.hpp>

// GCC's <omp.h> does not compile under clang-tidy.
extern "C" void omp_set_num_threads(int count) noexcept;

namespace starling {
namespace {

int cores_in_affinity_mask() {
  std::array<cpu_set_t, 8> masks{}; // One holds 1,024 cores, and the call fails if that is too few.
  sched_getaffinity(0, sizeof(masks), masks.data());
  return std::max(1, CPU_COUNT_S(sizeof(masks), masks.data()));
}

} // namespace

// The quota is rounded down: OpenMP's threads all wait for one that is being throttled.
int usable_cores() {
  static const auto quota = cpu_quota();
  const double cores = cores_in_affinity_mask();
  return static_cast<int>(std::clamp(quota.value_or(cores), 1.0, cores));
}

bool is_limited_by_quota() {
  return usable_cores() < cores_in_affinity_mask();
}

std::optional<int> requested_threads() {
  const char* value = std::getenv("OMP_NUM_THREADS"); // NOLINT(concurrency-mt-unsafe): none is set.
  const std::string_view levels = value != nullptr ? value : ""; // Such as "4,2", when nested.
  const auto count = config::small_number(config::trimmed(levels.substr(0, levels.find(','))));
  return count > 0 ? std::optional<int>(count) : std::nullopt;
}

void limit_kernel_threads(std::optional<int> count) {
  omp_set_num_threads(count.value_or(requested_threads().value_or(usable_cores())));
}

} // namespace starling
