#include <cuda_runtime.h>

#include <cub/block/block_reduce.cuh>
#include <cub/device/device_select.cuh>
#include <thrust/iterator/counting_iterator.h>

#include <starling/kernels/cuda/device_array.hpp>
#include <starling/kernels/cuda/launch.hpp>
#include <starling/kernels/cuda/sparse.hpp>
#include <starling/kernels/float_bits.hpp>

namespace starling::kernels::cuda {
namespace {

constexpr unsigned digit_bits = 8;
constexpr unsigned digits = 1U << digit_bits;
static_assert(digits == block_threads, "each thread of a block looks after one digit's count");

/// Higher for a larger magnitude, and then for a lower index, so that no two are equal.
__device__ uint64_t rank_of(const float* values, uint32_t index) {
  return (uint64_t{magnitude_of(values[index])} << 32U) | ~index;
}

struct has_rank {
  const float* values;
  uint64_t lowest;

  __device__ bool operator()(uint32_t index) const { return rank_of(values, index) >= lowest; }
};

struct is_changed {
  const float* before;
  const float* after;

  __device__ bool operator()(uint32_t index) const {
    return bits_of(before[index]) != bits_of(after[index]);
  }
};

/// Counts each digit at `shift`, among the ranks that share all higher digits with `prefix`.
__global__ void count_digits(const float* values, size_t size, uint64_t prefix, unsigned shift,
                             unsigned* counts) {
  __shared__ unsigned block_counts[digits]; // NOLINT(modernize-avoid-c-arrays)
  block_counts[threadIdx.x] = 0;
  __syncthreads();
  for (size_t i = thread_index(); i < size; i += thread_count())
    if (const uint64_t digit = (rank_of(values, i) ^ prefix) >> shift; digit < digits)
      atomicAdd(&block_counts[digit], 1U);
  __syncthreads();
  atomicAdd(&counts[threadIdx.x], block_counts[threadIdx.x]);
}

template <class Test>
__global__ void count_passing(const Test test, size_t size, unsigned* total) {
  using block_reduce = cub::BlockReduce<unsigned, block_threads>;
  __shared__ block_reduce::TempStorage scratch;
  unsigned count = 0;
  for (size_t i = thread_index(); i < size; i += thread_count())
    count += test(i) ? 1 : 0;
  count = block_reduce(scratch).Sum(count);
  if (threadIdx.x == 0)
    atomicAdd(total, count);
}

__global__ void gather(const float* values, const uint32_t* indices, size_t count, float* out) {
  for (size_t i = thread_index(); i < count; i += thread_count())
    out[i] = values[indices[i]];
}

__global__ void scatter(const float* values, const uint32_t* indices, size_t count, float* target) {
  for (size_t i = thread_index(); i < count; i += thread_count())
    target[indices[i]] = values[i];
}

__global__ void scatter_add(float factor, const float* values, const uint32_t* indices,
                            size_t count, float* target, int* failed) {
  for (size_t i = thread_index(); i < count; i += thread_count()) {
    float& sum = target[indices[i]];
    sum += factor * values[i];
    if (!isfinite(sum))
      atomicOr(failed, 1);
  }
}

/// A rank that exactly k values reach, found a digit at a time from the top.
uint64_t rank_of_top(const float* values, size_t size, size_t k, device where) {
  uint64_t prefix = 0;
  // This ends at the last digit if not before, since there no count is above one.
  for (unsigned shift = 64 - digit_bits;; shift -= digit_bits) {
    const auto device_counts = device_array<unsigned>::zeros(digits, where);
    count_digits<<<blocks_for(size), block_threads>>>(values, size, prefix, shift,
                                                      device_counts.get());
    const auto counts = device_counts.fetched();
    uint64_t digit = digits - 1;
    for (; counts[digit] < k; --digit)
      k -= counts[digit];
    prefix |= digit << shift;
    if (counts[digit] == k)
      return prefix;
  }
}

template <class Test>
size_t count_of(const Test& test, size_t size, device where) {
  const auto total = device_array<unsigned>::zeros(1, where);
  count_passing<<<blocks_for(size), block_threads>>>(test, size, total.get());
  return total.fetched()[0];
}

/// The values that pass `test`, of which there are `count`.
template <class Test>
selection selected(const Test& test, size_t count, const float* values, size_t size, device where) {
  if (count == 0)
    return {};
  const device_array<uint32_t> indices(count, where);
  const device_array<int64_t> written(1, where);
  size_t scratch_bytes = 0;
  const auto select = [&](void* scratch) {
    check(cub::DeviceSelect::If(scratch, scratch_bytes, thrust::counting_iterator<uint32_t>(0),
                                indices.get(), written.get(), static_cast<int64_t>(size), test),
          "select values");
  };
  select(nullptr); // Without scratch memory, CUB only says how much it needs.
  select(device_array<uint8_t>(scratch_bytes, where).get());
  const device_array<float> chosen(count, where);
  gather<<<blocks_for(count), block_threads>>>(values, indices.get(), count, chosen.get());
  return {indices.fetched(), chosen.fetched()};
}

} // namespace

selection top_k(const float* values, size_t size, size_t k, device where) {
  use(where);
  constexpr uint64_t above_zeros = uint64_t{1} << 32U;
  const has_rank test{values, std::max(rank_of_top(values, size, k, where), above_zeros)};
  const size_t count = test.lowest > above_zeros ? k : count_of(test, size, where);
  return selected(test, count, values, size, where);
}

std::optional<selection> changes(const float* before, const float* after, size_t size,
                                 size_t count_max, device where) {
  use(where);
  const is_changed test{before, after};
  const size_t count = count_of(test, size, where);
  if (count > count_max)
    return std::nullopt;
  return selected(test, count, after, size, where);
}

void assign(float* target, const std::vector<uint32_t>& indices, const std::vector<float>& values,
            device where) {
  use(where);
  const device_array<uint32_t> places(indices, where);
  const device_array<float> terms(values, where);
  scatter<<<blocks_for(indices.size()), block_threads>>>(terms.get(), places.get(), indices.size(),
                                                         target);
  finish();
}

bool add(float* target, float factor, const std::vector<uint32_t>& indices,
         const std::vector<float>& values, device where) {
  use(where);
  const device_array<uint32_t> places(indices, where);
  const device_array<float> terms(values, where);
  return without_failure(where, [&](int* failed) {
    scatter_add<<<blocks_for(indices.size()), block_threads>>>(factor, terms.get(), places.get(),
                                                               indices.size(), target, failed);
  });
}

} // namespace starling::kernels::cuda
