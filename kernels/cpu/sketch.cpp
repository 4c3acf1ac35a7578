#include <algorithm>
#include <array>

#include <starling/kernels/cpu/blocks.hpp>
#include <starling/kernels/cpu/sketch.hpp>
#include <starling/kernels/cpu/targets.hpp>
#include <starling/kernels/sorting_network.hpp>

// Highway compiles this file once for each instruction set, as it does backend.cpp.
// clang-format off
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "starling/kernels/cpu/sketch.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>
// clang-format on

HWY_BEFORE_NAMESPACE();
namespace starling::kernels::cpu::HWY_NAMESPACE {
namespace {

/// So many values are hashed at a time, in a loop that vectorises as those over the table cannot.
constexpr size_t batch_size = 256;

struct cell_batch {
  std::array<uint32_t, batch_size> columns;
  std::array<uint32_t, batch_size> signs;
};

/// The cells in `row` of the `count` values from `first` on.
HWY_NOINLINE cell_batch cells_of(const sketch_shape& shape, const sketch_hash hash, int row,
                                 size_t first, size_t count) {
  cell_batch cells;
  if (shape.given_cells.empty()) {
    uint64_t key = hash.key_of(row, first);
    for (size_t i = 0; i < count; ++i, key += scramble_step) {
      const auto [column, sign] = hash.cell_for(key);
      cells.columns[i] = column;
      cells.signs[i] = sign;
    }
  } else {
    for (size_t i = 0; i < count; ++i) {
      const auto [column, is_negated] = cell_of(shape, row, first + i);
      cells.columns[i] = column;
      cells.signs[i] = is_negated ? sign_bit : 0;
    }
  }
  return cells;
}

void sketch_row(const float* values, const sketch_shape& shape, const sketch_hash& hash, int row,
                float* out) {
  std::fill_n(out, shape.columns, 0.0F);
  std::array<float, batch_size> terms;
  for (size_t first = 0; first < shape.size; first += batch_size) {
    const size_t count = std::min(batch_size, shape.size - first);
    const auto cells = cells_of(shape, hash, row, first, count);
    for (size_t i = 0; i < count; ++i)
      terms[i] = with_sign(values[first + i], cells.signs[i]);
#pragma GCC unroll 4
    for (size_t i = 0; i < count; ++i)
      out[cells.columns[i]] += terms[i];
  }
}

void estimate_block(const float* table, const sketch_shape& shape, const sketch_hash& hash,
                    size_t begin, size_t end, float* out) {
  const auto network = sorting_network(shape.rows);
  std::array<std::array<float, batch_size>, sketch_shape::rows_max> votes;
  for (size_t first = begin; first < end; first += batch_size) {
    const size_t count = std::min(batch_size, end - first);
    for (int row = 0; row < shape.rows; ++row) {
      const auto cells = cells_of(shape, hash, row, first, count);
      const float* sums = table + row * size_t{shape.columns};
      for (size_t i = 0; i < count; ++i)
        votes[row][i] = with_sign(sums[cells.columns[i]], cells.signs[i]);
    }
    for (const auto [low, high] : network)
      for (size_t i = 0; i < count; ++i)
        put_in_order(votes[low][i], votes[high][i]);
    std::copy_n(votes[hash.median_rank()].begin(), count, out + first);
  }
}

} // namespace
} // namespace starling::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace starling::kernels::cpu {
namespace {

HWY_EXPORT(sketch_row);
HWY_EXPORT(estimate_block);

} // namespace

void sketch(const float* values, const sketch_shape& shape, const sketch_hash& hash, float* table) {
  // A thread takes whole rows, so it shares no cell, and only one row need fit in its cache.
#pragma omp parallel for schedule(dynamic) if (shape.size >= threaded_size_min)
  for (int row = 0; row < shape.rows; ++row)
    HWY_DYNAMIC_DISPATCH(sketch_row)(values, shape, hash, row, table + row * size_t{shape.columns});
}

void estimates(const float* table, const sketch_shape& shape, const sketch_hash& hash, float* out) {
  for_each_block(shape.size, [&](size_t first, size_t last) {
    HWY_DYNAMIC_DISPATCH(estimate_block)(table, shape, hash, first, last, out);
  });
}

} // namespace starling::kernels::cpu
#endif
