#pragma once

#include <algorithm>

#include <cuda_runtime.h>

#include <starling/kernels/cuda/gpu_scope.hpp>
#include <starling/kernels/cuda/status.hpp>

// What the files that nvcc compiles need to launch a kernel.

namespace starling::kernels::cuda {

constexpr unsigned block_threads = 256;
/// Enough to fill any GPU, and fixed, so that a sum's order does not depend on the model of GPU.
constexpr size_t blocks_max = 4096;

/// Queues a kernel, with `block_threads` in each block.
template <class... Parameters, class... Arguments>
void launch(const gpu_scope& gpu, void (*kernel)(Parameters...), dim3 grid,
            const Arguments&... arguments) {
  kernel<<<grid, block_threads, 0, gpu.stream()>>>(arguments...);
  check(cudaGetLastError(), "launch a kernel");
}

inline unsigned blocks_for(size_t size) {
  return static_cast<unsigned>(
      std::clamp<size_t>((size + block_threads - 1) / block_threads, 1, blocks_max));
}

__device__ inline size_t thread_index() {
  return size_t{blockIdx.x} * block_threads + threadIdx.x;
}

__device__ inline size_t thread_count() {
  return size_t{gridDim.x} * block_threads;
}

} // namespace starling::kernels::cuda
