#include <cmath>

#include <cuda_runtime.h>

#include <starling/kernels/cuda/device_array.hpp>
#include <starling/kernels/cuda/launch.hpp>
#include <starling/kernels/cuda/sketch.hpp>
#include <starling/kernels/sorting_network.hpp>

namespace starling::kernels::cuda {
namespace {

/// A whole number of units, in two's complement. Threads add to a cell in any order, which would
/// change a sum of floats from run to run.
using fixed_point = unsigned long long;

__global__ void add_to_cells(const float* values, size_t size, const sketch_hash hash,
                             double units_in_one, fixed_point* sums) {
  for (size_t i = thread_index(); i < size; i += thread_count()) {
    const auto units = static_cast<fixed_point>(__double2ll_rn(values[i] * units_in_one));
    for (int row = 0; units != 0 && row < hash.rows; ++row) {
      const hashed_cell cell = hash.cell_of(row, i);
      atomicAdd(&sums[row * size_t{hash.columns} + cell.column], cell.sign == 0 ? units : -units);
    }
  }
}

__global__ void to_floats(const fixed_point* sums, size_t cells, double unit, float* table) {
  for (size_t i = thread_index(); i < cells; i += thread_count())
    table[i] = static_cast<float>(static_cast<double>(static_cast<long long>(sums[i])) * unit);
}

__global__ void take_medians(const float* table, const sketch_hash hash, const row_pair* network,
                             size_t steps, float* out, size_t size) {
  float votes[sketch_hash::rows_max]; // NOLINT(modernize-avoid-c-arrays)
  for (size_t i = thread_index(); i < size; i += thread_count()) {
    for (int row = 0; row < hash.rows; ++row) {
      const hashed_cell cell = hash.cell_of(row, i);
      votes[row] = with_sign(table[row * size_t{hash.columns} + cell.column], cell.sign);
    }
    for (size_t step = 0; step < steps; ++step)
      put_in_order(votes[network[step].first], votes[network[step].second]);
    out[i] = votes[hash.median_rank()];
  }
}

/// A power of two so large that no sum overflows. If a value is not finite, neither is this.
double unit_for(const float* values, size_t size, device where) {
  // By the Cauchy-Schwarz inequality, this is at least the sum of all magnitudes.
  const double squares = squared_norms(values, 1, size, where)[0];
  const double bound = std::sqrt(static_cast<double>(size) * squares);
  return bound == 0 ? 1 : std::exp2(std::logb(bound) - 61);
}

} // namespace

void sketch(const float* values, size_t size, const sketch_hash& hash, float* table, device where) {
  const gpu_scope gpu(where);
  const double unit = unit_for(values, size, where);
  const size_t cells = hash.rows * size_t{hash.columns};
  const auto sums = device_array<fixed_point>::zeros(gpu, cells);
  launch(gpu, add_to_cells, blocks_for(size), values, size, hash, 1 / unit, sums.get());
  launch(gpu, to_floats, blocks_for(cells), sums.get(), cells, unit, table);
}

void estimates(const float* table, const sketch_hash& hash, float* out, size_t size, device where) {
  const gpu_scope gpu(where);
  const auto pairs = sorting_network(hash.rows);
  const device_array<row_pair> network(gpu, pairs);
  launch(gpu, take_medians, blocks_for(size), table, hash, network.get(), pairs.size(), out, size);
}

} // namespace starling::kernels::cuda
