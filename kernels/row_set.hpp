#pragma once

#include <functional>
#include <span>
#include <vector>

#include <starling/kernels/row_operations.hpp>
#include <starling/kernels/tensor.hpp>

namespace starling::kernels {

/// The mean of these rows.
mix even_mix(std::span<const int> rows);

/// For rows that are slices of longer ones: gives the squared distances of the whole rows, with a
/// function that computes those of the slices.
using distance_reducer =
    std::function<std::vector<double>(size_t count, const std::function<std::vector<double>()>&)>;

/// The rows that the kernels of row_math.hpp work on: tensors, or linear mixes of them.
///
/// Only the factors of a mix are kept. The kernels work its values out a few columns at a time, in
/// double, and round them to the nearest finite float. So n mixed rows cost no more memory than n²
/// factors, finite rows mix to finite rows, and a row with no share in a mix cannot affect it.
class row_set {
public:
  /// There is at least one, and all are float32 and alike in size and device.
  explicit row_set(std::span<const tensor> rows, distance_reducer reducer = {});

  int count() const { return static_cast<int>(rows_.size()); }
  size_t length() const { return sources_.front().size(); }
  device where() const { return sources_.front().where(); }
  const distance_reducer& reducer() const { return reducer_; }

  /// One row for each of these mixes of the present rows.
  row_set mixed(std::span<const mix> mixes) const;
  /// Each row times its factor.
  row_set scaled(std::span<const double> factors) const;
  /// The same rows, and then one more.
  row_set with(const tensor& row) const;
  row_set with(const mix& row) const;

  /// For a back end. It is valid while this set is.
  row_operands operands() const;

private:
  row_set() = default;

  mix in_sources(const mix& of_rows) const;

  distance_reducer reducer_;
  std::vector<tensor> sources_;
  std::vector<mix> rows_; ///< Of the sources, in their order, without zero factors.
};

} // namespace starling::kernels
