#pragma once

#include <vector>

#include <starling/kernels/row_math.hpp>

namespace starling::robust {

/// How weighted rows spread along the direction v in which they vary most.
struct spread {
  double variance = 0;         ///< The top eigenvalue of their covariance.
  std::vector<double> offsets; ///< For each share, (x_i − μ)·v, up to a factor common to all.
};

/// The spread of the rows that have a share in `mean`, whose factors are positive and add up to 1.
/// It needs only the squared distances between the rows, and costs the cube of their number.
spread widest_spread(const kernels::matrix& distances, const kernels::mix& mean);

} // namespace starling::robust
