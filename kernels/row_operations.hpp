#pragma once

#include <cstddef>
#include <variant>
#include <vector>

// The operations on many rows at once that each back end runs. Here are their arguments; their
// maths is in column_math.hpp.

namespace starling::kernels {

struct share {
  int row;
  double factor;

  bool operator==(const share& other) const { return row == other.row && factor == other.factor; }
};

/// Σ factor·row. Without any share, it is all zeros.
using mix = std::vector<share>;

/// Rows of `length` values, each a mix of the sources.
struct row_operands {
  std::vector<const float*> sources;
  const std::vector<mix>* rows;
  size_t length;
};

/// For sums of squares. `single` is good to about 1e-6, enough to rank distances, and on a CPU
/// faster. Either way, finite rows give finite sums.
enum class precision : unsigned char { single, full };

struct row_pair {
  int first;
  int second;
};

/// One coordinate of every row. The value of row or rank r is at r·stride.
struct column {
  const float* by_row;
  const float* by_rank; ///< In rising order, if the operation `sorts`.
  size_t stride;
  int count;
};

struct first_value_operation {
  static constexpr bool sorts = false;
};

struct deviation_operation {
  static constexpr bool sorts = false;
};

/// The mean of the ranks first..last.
struct ranks_operation {
  static constexpr bool sorts = true;

  int first;
  int last;
};

/// The mean of the `kept` values nearest the centre.
struct nearest_operation {
  static constexpr bool sorts = true;

  ranks_operation center;
  int kept;
};

/// Makes one value of each column.
using column_operation =
    std::variant<first_value_operation, deviation_operation, ranks_operation, nearest_operation>;

} // namespace starling::kernels
