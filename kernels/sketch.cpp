#include <cmath>
#include <limits>

#include <starling/kernels/cpu/backend.hpp>
#include <starling/kernels/cpu/selection.hpp>
#include <starling/kernels/cpu/sketch.hpp>
#include <starling/kernels/cuda/backend.hpp>
#include <starling/kernels/cuda/sketch.hpp>
#include <starling/kernels/invariant.hpp>
#include <starling/kernels/sketch.hpp>
#include <starling/kernels/sorting_network.hpp>

namespace starling::kernels {
namespace {

static_assert(sketch_shape::rows_max == sketch_hash::rows_max);

sketch_hash hash_of(const sketch_shape& shape) {
  return {.rows = shape.rows, .columns = shape.columns, .seed = shape.seed};
}

void check_shape(const sketch_shape& shape, device where) {
  invariant(1 <= shape.rows && shape.rows <= sketch_shape::rows_max && shape.columns >= 1 &&
                shape.cells() <= std::numeric_limits<uint32_t>::max(),
            "a sketch has some cells, and not too many");
  invariant(shape.given_cells.empty() ||
                (!where.is_cuda() && shape.given_cells.size() == shape.size * shape.rows),
            "given cells are complete, and for the CPU");
}

void check_table(const tensor& table, const sketch_shape& shape) {
  check_shape(shape, table.where());
  invariant(table.size() == shape.cells(), "the table has the sketch's shape");
}

} // namespace

sketch_cell cell_of(const sketch_shape& shape, int row, uint64_t index) {
  if (!shape.given_cells.empty())
    return shape.given_cells[row * shape.size + index];
  const auto [column, sign] = hash_of(shape).cell_of(row, index);
  return {.column = column, .is_negated = sign != 0};
}

tensor sketch(const tensor& values, const sketch_shape& shape) {
  check_shape(shape, values.where());
  invariant(values.size() == shape.size, "the values have the sketch's size");
  auto table = tensor::uninitialized(shape.cells(), values.where());
  if (values.where().is_cuda())
    cuda::sketch(values.data(), shape.size, hash_of(shape), table.mutable_data(), values.where());
  else
    cpu::sketch(values.data(), shape, hash_of(shape), table.mutable_data());
  return table;
}

sparse_vector sketch(const sparse_vector& entries, const sketch_shape& shape) {
  check_shape(shape, {});
  invariant(entries.size == shape.size, "the entries have the sketch's size");
  auto table = tensor::zeros(shape.cells());
  for (int row = 0; row < shape.rows; ++row) {
    float* cells = table.mutable_data() + row * size_t{shape.columns};
    for (size_t i = 0; i < entries.indices.size(); ++i) {
      const auto [column, is_negated] = cell_of(shape, row, entries.indices[i]);
      cells[column] += with_sign(entries.values[i], is_negated ? sign_bit : 0);
    }
  }
  return cpu::entries_within(table.values(), cpu::cutoff{});
}

tensor estimates(const tensor& table, const sketch_shape& shape) {
  check_table(table, shape);
  auto result = tensor::uninitialized(shape.size, table.where());
  if (table.where().is_cuda())
    cuda::estimates(table.data(), hash_of(shape), result.mutable_data(), shape.size, table.where());
  else
    cpu::estimates(table.data(), shape, hash_of(shape), result.mutable_data());
  return result;
}

double norm_estimate(const tensor& table, const sketch_shape& shape) {
  check_table(table, shape);
  std::vector<double> squares(shape.rows);
  if (table.where().is_cuda())
    squares = cuda::squared_norms(table.data(), shape.rows, shape.columns, table.where());
  else
    for (int row = 0; row < shape.rows; ++row)
      squares[row] = cpu::squared_norm(table.data() + row * size_t{shape.columns}, shape.columns);
  for (const auto [low, high] : sorting_network(shape.rows))
    put_in_order(squares[low], squares[high]);
  return std::sqrt(squares[hash_of(shape).median_rank()]);
}

} // namespace starling::kernels
