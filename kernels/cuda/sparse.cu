#include <cuda_runtime.h>

#include <cub/block/block_reduce.cuh>
#include <cub/block/block_scan.cuh>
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

/// The search for a rank that exactly k values reach, a digit at a time from the top. It is kept on
/// the GPU, so that the host need not wait for each digit. It starts as zeros.
struct rank_search {
  uint64_t prefix; ///< The digits found so far.
  uint32_t above;  ///< How many values rank above all those with that prefix.
  bool is_over;
  uint32_t counts[digits]; // NOLINT(modernize-avoid-c-arrays)
};

struct is_in_top {
  const float* values;
  const rank_search* search;

  __device__ bool operator()(uint32_t index) const {
    return magnitude_of(values[index]) != 0 && rank_of(values, index) >= search->prefix;
  }
};

struct is_changed {
  const float* before;
  const float* after;

  __device__ bool operator()(uint32_t index) const {
    return bits_of(before[index]) != bits_of(after[index]);
  }
};

/// Counts each digit at `shift`, among the ranks that have the search's prefix.
__global__ void count_digits(const float* values, size_t size, unsigned shift,
                             rank_search* search) {
  if (search->is_over)
    return;
  const uint64_t prefix = search->prefix;
  __shared__ uint32_t block_counts[digits]; // NOLINT(modernize-avoid-c-arrays)
  block_counts[threadIdx.x] = 0;
  __syncthreads();
  for (size_t i = thread_index(); i < size; i += thread_count())
    if (const uint64_t digit = (rank_of(values, i) ^ prefix) >> shift; digit < digits)
      atomicAdd(&block_counts[digit], 1U);
  __syncthreads();
  if (block_counts[threadIdx.x] != 0)
    atomicAdd(&search->counts[threadIdx.x], block_counts[threadIdx.x]);
}

/// One block finds the digit at `shift` of the k-th highest rank, and clears the counts.
__global__ void choose_digit(uint32_t k, unsigned shift, rank_search* search) {
  using block_scan = cub::BlockScan<uint32_t, block_threads>;
  __shared__ block_scan::TempStorage scratch;
  const uint64_t digit = digits - 1 - threadIdx.x;
  const uint32_t count = search->counts[digit]; // Zero once the search is over.
  search->counts[digit] = 0;
  const uint32_t above_prefix = search->above;
  uint32_t above = 0;
  block_scan(scratch).ExclusiveSum(count, above);
  above += above_prefix;
  __syncthreads(); // All have read the search before one changes it.
  if (above < k && k <= above + count) {
    search->prefix |= digit << shift;
    search->above = above;
    search->is_over = above + count == k; // At the last digit if not before, as no count exceeds 1.
  }
}

constexpr unsigned places_per_thread = chunk::size_max / block_threads;
using block_counter = cub::BlockScan<uint32_t, block_threads>;

/// How many of the block's ranks reach `least`: in all, and in the threads before this one.
__device__ uint2 count_reaching(const uint64_t* ranks, uint64_t least,
                                block_counter::TempStorage& scratch) {
  uint32_t own = 0;
  for (unsigned i = 0; i < places_per_thread; ++i)
    own += ranks[i] >= least ? 1 : 0;
  uint2 counts{};
  block_counter(scratch).ExclusiveSum(own, counts.y, counts.x);
  __syncthreads(); // The next count uses the same scratch memory.
  return counts;
}

/// A block takes a chunk at a time, holds it in registers, and bisects for a rank that k reach.
__global__ void select_in_chunks(const float* values, const chunk* chunks, size_t count,
                                 uint16_t* places, float* top) {
  constexpr unsigned place_bits = 13;
  __shared__ block_counter::TempStorage scratch;
  for (size_t next = blockIdx.x; next < count; next += gridDim.x) {
    const chunk own = chunks[next];
    const uint32_t first = threadIdx.x * places_per_thread;
    uint64_t ranks[places_per_thread] = {}; // NOLINT(modernize-avoid-c-arrays)
    for (uint32_t i = 0; i < places_per_thread; ++i)
      if (first + i < own.size())
        ranks[i] = uint64_t{magnitude_of(values[own.index_of(first + i)])} << place_bits |
                   (chunk::size_max - first - i);
    uint64_t limit = 0;
    uint2 reaching{};
    for (uint64_t bit = uint64_t{1} << (30 + place_bits); reaching.x != own.k; bit >>= 1U) {
      reaching = count_reaching(ranks, limit | bit, scratch);
      limit |= reaching.x >= own.k ? bit : 0;
    }
    size_t result = own.first_result + reaching.y;
    for (uint32_t i = 0; i < places_per_thread; ++i) {
      if (ranks[i] >= limit) {
        places[result] = static_cast<uint16_t>(first + i);
        top[result++] = values[own.index_of(first + i)];
      }
    }
  }
}

__global__ void count_changes(const is_changed test, size_t size, unsigned* total) {
  using block_reduce = cub::BlockReduce<unsigned, block_threads>;
  __shared__ block_reduce::TempStorage scratch;
  unsigned count = 0;
  for (size_t i = thread_index(); i < size; i += thread_count())
    count += test(i) ? 1 : 0;
  count = block_reduce(scratch).Sum(count);
  if (threadIdx.x == 0)
    atomicAdd(total, count);
}

__global__ void gather(const float* values, const uint32_t* indices, const uint32_t* count,
                       float* out) {
  for (size_t i = thread_index(); i < *count; i += thread_count())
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

/// Each block ends by adding its counts to the totals, so it should have many values to count.
unsigned blocks_to_count(size_t size) {
  constexpr size_t values_per_thread = 16;
  return blocks_for(size / values_per_thread);
}

/// The values that pass `test`, of which there are at most `count_max`.
template <class Test>
selection selected(const gpu_scope& gpu, const Test& test, size_t count_max, const float* values,
                   size_t size) {
  const auto indices = device_array<uint32_t>::of_varying_size(gpu, count_max);
  const auto chosen = device_array<float>::of_varying_size(gpu, count_max);
  const device_array<uint32_t> written(gpu, 1);
  size_t scratch_bytes = 0;
  const auto select = [&](void* scratch) {
    check(cub::DeviceSelect::If(scratch, scratch_bytes, thrust::counting_iterator<uint32_t>(0),
                                indices.get(), written.get(), static_cast<int64_t>(size), test,
                                gpu.stream()),
          "select values");
  };
  select(nullptr); // Without scratch memory, CUB only says how much it needs.
  select(device_array<uint8_t>(gpu, scratch_bytes).get());
  launch(gpu, gather, blocks_for(count_max), values, indices.get(), written.get(), chosen.get());

  selection result{std::vector<uint32_t>(count_max), std::vector<float>(count_max)};
  uint32_t count = 0;
  readback results(gpu);
  indices.add_to(results, result.indices.data());
  chosen.add_to(results, result.values.data());
  written.add_to(results, &count);
  results.wait();
  result.indices.resize(count);
  result.values.resize(count);
  return result;
}

} // namespace

selection top_k(const float* values, size_t size, size_t k, device where) {
  const gpu_scope gpu(where);
  const auto search = device_array<rank_search>::zeros(gpu, 1);
  for (unsigned shift = 64; shift > 0;) {
    shift -= digit_bits;
    launch(gpu, count_digits, blocks_to_count(size), values, size, shift, search.get());
    launch(gpu, choose_digit, 1, static_cast<uint32_t>(k), shift, search.get());
  }
  return selected(gpu, is_in_top{values, search.get()}, k, values, size);
}

void top_k_of_chunks(const float* values, const std::vector<chunk>& chunks, uint16_t* places,
                     float* top, device where) {
  const gpu_scope gpu(where);
  const size_t count = chunks.back().first_result + chunks.back().k;
  const device_array<chunk> shapes(gpu, chunks);
  const device_array<uint16_t> found_places(gpu, count);
  const device_array<float> found_values(gpu, count);
  launch(gpu, select_in_chunks, blocks_for(chunks.size() * block_threads), values, shapes.get(),
         chunks.size(), found_places.get(), found_values.get());
  readback results(gpu);
  found_places.add_to(results, places);
  found_values.add_to(results, top);
  results.wait();
}

std::optional<selection> changes(const float* before, const float* after, size_t size,
                                 size_t count_max, device where) {
  const gpu_scope gpu(where);
  const is_changed test{before, after};
  const auto total = device_array<unsigned>::zeros(gpu, 1);
  launch(gpu, count_changes, blocks_to_count(size), test, size, total.get());
  const size_t count = total.fetched(gpu)[0];
  if (count > count_max)
    return std::nullopt;
  return count == 0 ? selection{} : selected(gpu, test, count, after, size);
}

void assign(float* target, const std::vector<uint32_t>& indices, const std::vector<float>& values,
            device where) {
  const gpu_scope gpu(where);
  const device_array<uint32_t> places(gpu, indices);
  const device_array<float> terms(gpu, values);
  launch(gpu, scatter, blocks_for(indices.size()), terms.get(), places.get(), indices.size(),
         target);
}

bool add(float* target, float factor, const std::vector<uint32_t>& indices,
         const std::vector<float>& values, device where) {
  const gpu_scope gpu(where);
  const device_array<uint32_t> places(gpu, indices);
  const device_array<float> terms(gpu, values);
  return without_failure(gpu, [&](int* failed, readback&) {
    launch(gpu, scatter_add, blocks_for(indices.size()), factor, terms.get(), places.get(),
           indices.size(), target, failed);
  });
}

} // namespace starling::kernels::cuda
