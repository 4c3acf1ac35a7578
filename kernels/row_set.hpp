#pragma once

#include <span>
#include <vector>

#include <starling/kernels/row_operations.hpp>
#include <starling/kernels/tensor.hpp>

namespace starling::kernels {

/// The mean of these rows.
mix even_mix(std::span<const int> rows);

/// The rows that the kernels of row_math.hpp work on: tensors, or linear mixes of them.
///
/// Only the factors of a mix are kept. The kernels work its values out a few columns at a time, in
/// double, and round them to the nearest finite float. So n mixed rows cost no more memory than n²
/// factors, finite rows mix to finite rows, and a row with no share in a mix cannot affect it.
class row_set {
public:
  /// There is at least one, and all are float32 and alike in size and device.
  explicit row_set(std::span<const tensor> rows);

  int count() const { return static_cast<int>(rows_.size()); }
  size_t length() const { return sources_.front().size(); }
  device where() const { return sources_.front().where(); }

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

  std::vector<tensor> sources_;
  std::vector<mix> rows_; ///< Of the sources, in their order, without zero factors.
};

} // namespace starling::kernels
