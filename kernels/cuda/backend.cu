#include <vector>

#include <cuda_runtime.h>

#include <cub/block/block_reduce.cuh>

#include <starling/kernels/cuda/backend.hpp>
#include <starling/kernels/cuda/device_array.hpp>
#include <starling/kernels/cuda/launch.hpp>

namespace starling::kernels::cuda {
namespace {

struct one_lane {
  __device__ static float all(float value) { return value; }
  __device__ static float load(const float* from) { return *from; }
  __device__ static void store(float* to, float value) { *to = value; }
  __device__ static float sqrt(float value) { return sqrtf(value); }
};

#define STARLING_ELEMENT __device__ __forceinline__
#include <starling/kernels/element_math.hpp>

template <class Operation>
__global__ void sweep(const Operation op, size_t begin, size_t end, int* non_finite) {
  bool finite = true;
  for (size_t i = begin + thread_index(); i < end; i += thread_count())
    if (!isfinite(element(one_lane{}, op, i)))
      finite = false;
  if (!finite && non_finite != nullptr)
    atomicOr(non_finite, 1);
}

__global__ void sum_squares(const float* values, size_t size, double* block_sums) {
  using block_reduce = cub::BlockReduce<double, block_threads>;
  __shared__ block_reduce::TempStorage scratch;
  double sum = 0;
  for (size_t i = thread_index(); i < size; i += thread_count())
    sum += double{values[i]} * values[i];
  sum = block_reduce(scratch).Sum(sum);
  if (threadIdx.x == 0)
    block_sums[blockIdx.x] = sum;
}

template <class Operation>
void start_sweep(const gpu_scope& gpu, const Operation& op, const pass& range, int* non_finite) {
  launch(gpu, sweep<Operation>, blocks_for(range.end - range.begin), op, range.begin, range.end,
         non_finite);
}

void start_pass(const gpu_scope& gpu, const pass& next, int* non_finite) {
  std::visit([&](const auto& op) { start_sweep(gpu, op, next, non_finite); }, next.work);
}

} // namespace

bool run(const std::vector<pass>& passes, device where) {
  const gpu_scope gpu(where);
  return without_failure(gpu, [&](int* non_finite, readback&) {
    for (const pass& next : passes)
      start_pass(gpu, next, non_finite);
  });
}

void run_unchecked(const pass& work, device where) {
  start_pass(gpu_scope(where), work, nullptr);
}

std::vector<double> squared_norms(const float* values, size_t rows, size_t size, device where) {
  const gpu_scope gpu(where);
  const size_t blocks = blocks_for(size);
  const device_array<double> device_sums(gpu, rows * blocks);
  for (size_t row = 0; row < rows; ++row)
    launch(gpu, sum_squares, blocks_for(size), values + row * size, size,
           device_sums.get() + row * blocks);
  const auto sums = device_sums.fetched(gpu);
  std::vector<double> totals(rows);
  for (size_t i = 0; i < sums.size(); ++i)
    totals[i / blocks] += sums[i];
  return totals;
}

} // namespace starling::kernels::cuda
