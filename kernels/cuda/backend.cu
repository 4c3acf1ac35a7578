#include <numeric>
#include <vector>

#include <cuda_runtime.h>

#include <cub/block/block_reduce.cuh>

#include <starling/kernels/cuda/backend.hpp>
#include <starling/kernels/cuda/launch.hpp>
#include <starling/kernels/memory_pool.hpp>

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
  if (!finite)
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
void launch(const Operation& op, size_t begin, size_t end, int* non_finite) {
  sweep<<<blocks_for(end - begin), block_threads>>>(op, begin, end, non_finite);
  check(cudaGetLastError(), "launch a kernel");
}

} // namespace

int device_count() {
  int count = 0;
  return cudaGetDeviceCount(&count) == cudaSuccess ? count : 0;
}

void* allocate(size_t bytes, device where) {
  use(where);
  void* block = nullptr;
  check(cudaMalloc(&block, bytes), "allocate a tensor");
  return block;
}

void release(void* block) {
  check(cudaFree(block), "free a tensor");
}

void copy(void* to, device to_device, const void* from, device from_device, size_t bytes) {
  use(to_device.is_cuda() ? to_device : from_device);
  // Only the peer copy is ordered with the work of both GPUs.
  check(to_device.is_cuda() && from_device.is_cuda()
            ? cudaMemcpyPeer(to, to_device.gpu, from, from_device.gpu, bytes)
            : cudaMemcpy(to, from, bytes, cudaMemcpyDefault),
        "copy a tensor");
}

bool run(const operation& work, size_t begin, size_t end, device where) {
  use(where);
  const auto flag = borrow_memory(sizeof(int), where);
  check(cudaMemsetAsync(flag.get(), 0, sizeof(int)), "clear a flag");
  std::visit([&](const auto& op) { launch(op, begin, end, static_cast<int*>(flag.get())); }, work);
  int non_finite = 0;
  check(cudaMemcpy(&non_finite, flag.get(), sizeof(int), cudaMemcpyDeviceToHost), "run a kernel");
  return non_finite == 0;
}

double squared_norm(const float* values, size_t size, device where) {
  use(where);
  const unsigned blocks = blocks_for(size);
  const size_t bytes = blocks * sizeof(double);
  const auto device_sums = borrow_memory(bytes, where);
  sum_squares<<<blocks, block_threads>>>(values, size, static_cast<double*>(device_sums.get()));
  check(cudaGetLastError(), "launch a kernel");
  std::vector<double> sums(blocks);
  check(cudaMemcpy(sums.data(), device_sums.get(), bytes, cudaMemcpyDeviceToHost), "run a kernel");
  return std::accumulate(sums.begin(), sums.end(), 0.0);
}

} // namespace starling::kernels::cuda
