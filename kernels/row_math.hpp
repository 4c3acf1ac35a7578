#pragma once

#include <span>
#include <vector>

#include <starling/kernels/row_set.hpp>

// Arithmetic across n rows of d values, on the device that holds them. Each function reads the rows
// once and can count beyond float, so finite rows give finite results, however large they are.
// Beside its result it takes a few kilobytes a row on each CPU thread, or the size of two rows on a
// GPU.

namespace starling::kernels {

/// The most rows that the functions below sort or compare in pairs.
constexpr int rows_max = 1024;

using matrix = std::vector<std::vector<double>>;

/// Σ factor·row. Where a row with a share in it is not finite, neither is the result.
tensor sum_of(const row_set& rows, const mix& shares);

/// The same, with a factor for each of these rows, which may be empty. It is summed in double, so
/// if the factors add up to 1, a value that all rows have comes out with the same bits.
tensor blend_of(std::span<const tensor> rows, std::span<const double> factors);

tensor mean_of_rows(const row_set& rows);

/// For each coordinate, the sample standard deviation; zero for one row.
tensor deviation_of(const row_set& rows);

/// Places among the values of a coordinate in rising order, from 0, both included.
struct rank_range {
  int first;
  int last;
};

/// The middle rank of `count` values, or the two middle ones: only their midpoint has no bias.
constexpr rank_range middle_of(int count) {
  return {.first = (count - 1) / 2, .last = count / 2};
}

/// For each coordinate, the mean of the values with these ranks. The rows are finite.
tensor mean_of_ranks(const row_set& rows, rank_range ranks);

/// For each coordinate, the mean of the `kept` values nearest `mean_of_ranks(rows, center)`. A tie
/// goes to the earlier row. The rows are finite.
tensor mean_of_nearest(const row_set& rows, rank_range center, int kept);

/// ‖x_i − x_j‖² for all i and j. It is summed from differences: the shortcut by dot products
/// cancels badly for rows that are close together.
matrix squared_distances(const row_set& rows, precision sums = precision::single);

/// ‖x_i − point‖² for each i. The empty mix is the origin, and so gives the squared norms.
std::vector<double> squared_distances_to(const row_set& rows, const mix& point);
std::vector<double> squared_distances_to(const row_set& rows, const tensor& point);
std::vector<double> squared_distances_to(std::span<const tensor> rows, const tensor& point);

} // namespace starling::kernels
