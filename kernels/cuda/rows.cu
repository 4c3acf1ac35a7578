#include <algorithm>
#include <cfloat>
#include <vector>

#include <cuda_runtime.h>

#include <cub/block/block_reduce.cuh>

#include <starling/kernels/cuda/device_array.hpp>
#include <starling/kernels/cuda/launch.hpp>
#include <starling/kernels/cuda/rows.hpp>
#include <starling/kernels/sorting_network.hpp>

namespace starling::kernels::cuda {
namespace {

struct wide_lane {
  __device__ static double all(double value) { return value; }
  __device__ static double load(const float* from) { return *from; }
  __device__ static double sqrt(double value) { return ::sqrt(value); }
  __device__ static double abs(double value) { return fabs(value); }
  __device__ static double min(double a, double b) { return fmin(a, b); }
  __device__ static double max(double a, double b) { return fmax(a, b); }
  __device__ static double pick(bool which, double yes, double no) { return which ? yes : no; }
};

#define STARLING_ELEMENT __device__ __forceinline__
#include <starling/kernels/column_math.hpp>

/// The columns first..first+width-1 of every row, one row after another.
struct slab {
  float* values;
  size_t first;
  size_t width;
  int count;
};

/// Row r has the shares starts[r]..starts[r+1]-1.
__global__ void fill(slab out, const float* const* sources, const share* shares,
                     const size_t* starts) {
  for (size_t i = thread_index(); i < out.count * out.width; i += thread_count()) {
    const size_t row = i / out.width;
    const size_t place = out.first + i % out.width;
    double sum = 0;
    for (size_t part = starts[row]; part < starts[row + 1]; ++part)
      sum += shares[part].factor * sources[shares[part].row][place];
    out.values[i] = static_cast<float>(saturated(wide_lane{}, sum));
  }
}

/// Each thread sorts whole columns, so none waits for another.
__global__ void sort_columns(slab in, const row_pair* network, size_t steps, float* sorted) {
  for (size_t i = thread_index(); i < in.width; i += thread_count()) {
    for (int row = 0; row < in.count; ++row)
      sorted[row * in.width + i] = in.values[row * in.width + i];
    for (size_t step = 0; step < steps; ++step) {
      float& low = sorted[network[step].first * in.width + i];
      float& high = sorted[network[step].second * in.width + i];
      const float least = fminf(low, high);
      high = fmaxf(low, high);
      low = least;
    }
  }
}

template <class Operation>
__global__ void reduce_slab(const Operation op, slab in, const float* sorted, float* out) {
  for (size_t i = thread_index(); i < in.width; i += thread_count()) {
    const column values{in.values + i, sorted + i, in.width, in.count};
    out[in.first + i] = static_cast<float>(reduce(wide_lane{}, op, values));
  }
}

/// The blocks (p, y) share the columns of pair p, and each adds to a sum of its own.
__global__ void add_distances(slab in, const row_pair* pairs, double* sums) {
  using block_reduce = cub::BlockReduce<double, block_threads>;
  __shared__ block_reduce::TempStorage scratch;
  const float* a = in.values + pairs[blockIdx.x].first * in.width;
  const float* b = in.values + pairs[blockIdx.x].second * in.width;
  const size_t step = size_t{gridDim.y} * block_threads;
  double sum = 0;
  for (size_t i = size_t{blockIdx.y} * block_threads + threadIdx.x; i < in.width; i += step) {
    const double gap = double{a[i]} - b[i];
    sum += gap * gap;
  }
  sum = block_reduce(scratch).Sum(sum);
  if (threadIdx.x == 0)
    sums[size_t{blockIdx.y} * gridDim.x + blockIdx.x] += sum;
}

/// So that a slab is about as large as one row.
size_t slab_width(const row_operands& given) {
  const size_t count = given.rows->size();
  return std::max<size_t>((given.length + count - 1) / count, block_threads);
}

/// Works out the values of the rows a slab at a time, and has `start` launch kernels on each.
template <class Start>
void for_each_slab(const gpu_scope& gpu, const row_operands& given, Start start) {
  std::vector<share> all_shares;
  std::vector<size_t> all_starts{0};
  for (const auto& row : *given.rows) {
    all_shares.insert(all_shares.end(), row.begin(), row.end());
    all_starts.push_back(all_shares.size());
  }
  const device_array<const float*> sources(gpu, given.sources);
  const device_array<share> shares(gpu, all_shares);
  const device_array<size_t> starts(gpu, all_starts);
  const size_t count = given.rows->size();
  const size_t width = slab_width(given);
  const device_array<float> values(gpu, count * width);
  for (size_t first = 0; first < given.length; first += width) {
    const slab next{values.get(), first, std::min(width, given.length - first),
                    static_cast<int>(count)};
    launch(gpu, fill, blocks_for(count * next.width), next, sources.get(), shares.get(),
           starts.get());
    start(next);
  }
}

template <class Operation>
void reduce_slabs(const gpu_scope& gpu, const Operation& op, const row_operands& given,
                  float* out) {
  const auto count = static_cast<int>(given.rows->size());
  const auto pairs = sorting_network(Operation::sorts ? count : 0);
  const device_array<row_pair> network(gpu, pairs);
  const device_array<float> sorted(gpu, count * slab_width(given));
  for_each_slab(gpu, given, [&](const slab& next) {
    const unsigned blocks = blocks_for(next.width);
    if (Operation::sorts)
      launch(gpu, sort_columns, blocks, next, network.get(), pairs.size(), sorted.get());
    launch(gpu, reduce_slab<Operation>, blocks, op, next, sorted.get(), out);
  });
}

} // namespace

void reduce_columns(const row_operands& given, const column_operation& work, float* out,
                    device where) {
  const gpu_scope gpu(where);
  std::visit([&](const auto& op) { reduce_slabs(gpu, op, given, out); }, work);
}

std::vector<double> squared_distances(const row_operands& given, const std::vector<row_pair>& pairs,
                                      device where) {
  const gpu_scope gpu(where);
  const size_t blocks_per_pair =
      std::clamp<size_t>(blocks_max / pairs.size(), 1, blocks_for(slab_width(given)));
  const dim3 grid(static_cast<unsigned>(pairs.size()), static_cast<unsigned>(blocks_per_pair));
  const auto device_sums = device_array<double>::zeros(gpu, blocks_per_pair * pairs.size());
  const device_array<row_pair> device_pairs(gpu, pairs);
  for_each_slab(gpu, given, [&](const slab& next) {
    launch(gpu, add_distances, grid, next, device_pairs.get(), device_sums.get());
  });
  const auto sums = device_sums.fetched(gpu);
  std::vector<double> totals(pairs.size());
  for (size_t i = 0; i < sums.size(); ++i)
    totals[i % pairs.size()] += sums[i];
  return totals;
}

} // namespace starling::kernels::cuda
