#pragma once

#include <cstddef>
#include <cstdint>
#include <limits>
#include <vector>

// What a test can set and see of the mock. It does so while no other thread calls CUDA.

namespace starling::test::gpu_mock {

struct gpu_state {
  size_t memory_bytes = size_t{4} << 30U;
  bool has_kernel_image = true; ///< Without one, it claims compute capability 7.0.
  bool skips_kernels = false;   ///< A launch succeeds, and does nothing.
  bool has_context = false;     ///< Set by its first use. A real context takes much memory.
};

struct call_counts {
  int64_t allocations = 0;    ///< Of device memory and of pinned memory.
  int64_t blocking_calls = 0; ///< Those in which the host may wait for a GPU.
  int64_t device_wide_waits = 0;
  int64_t default_stream_calls = 0;
  int64_t pageable_copies = 0;
  int64_t downloads = 0;
};

struct machine {
  int driver_version = 0; ///< As CUDA writes it, such as 12040. Zero means no driver.
  std::vector<gpu_state> gpus;
  bool can_pin_memory = true;
  call_counts counts;
};

/// It starts as STARLING_MOCK_GPUS and STARLING_MOCK_DRIVER say, or with two sound GPUs.
machine& the_machine();

/// The calls that `work` makes.
template <class Work>
call_counts calls_of(const Work& work) {
  the_machine().counts = {};
  work();
  return the_machine().counts;
}

} // namespace starling::test::gpu_mock
