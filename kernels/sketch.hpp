#pragma once

#include <cstdint>
#include <vector>

#include <starling/kernels/sparse.hpp>

// The Count Sketch (Charikar, Chen and Farach-Colton, ICALP 2002): in each row of a small table,
// every value is added to one cell, with a sign. It is linear, so sketches can be averaged. A table
// is a flat tensor, row after row, and a function runs on the device that holds its tensor.

namespace starling::kernels {

struct sketch_cell {
  uint32_t column;
  bool is_negated;
};

struct sketch_shape {
  static constexpr int rows_max = 16;

  size_t size = 0; ///< Of the vectors that are sketched.
  int rows = 1;
  uint32_t columns = 1; ///< rows·columns is below 2³².
  uint64_t seed = 0;
  /// To replay another implementation: `size` cells for each row, in place of the hash. CPU only.
  std::vector<sketch_cell> given_cells;

  size_t cells() const { return size_t{columns} * static_cast<size_t>(rows); }
};

/// Where value `index` goes in that row. It is hashed afresh each time, so it takes no memory.
sketch_cell cell_of(const sketch_shape& shape, int row, uint64_t index);

/// The table of finite `values`. The same input gives the same bits on any number of threads.
tensor sketch(const tensor& values, const sketch_shape& shape);

/// The cells of the table that are not zero.
sparse_vector sketch(const sparse_vector& entries, const sketch_shape& shape);

/// For each value, the median over the rows of its signed cell; of two middle ones, the lower.
tensor estimates(const tensor& table, const sketch_shape& shape);

/// The same median of the norms of the rows.
double norm_estimate(const tensor& table, const sketch_shape& shape);

} // namespace starling::kernels
