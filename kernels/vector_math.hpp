#pragma once

#include <span>

#include <starling/kernels/tensor.hpp>

// Arithmetic on float32 tensors. Each function runs on the device that holds its arguments.

namespace starling::kernels {

bool all_finite(const tensor& values);

/// The Euclidean norm, summed in double so that it is finite for any finite values.
double norm(const tensor& values);

/// The factor, at most 1, that brings the norm of `values` down to `norm_max`; PyTorch's formula.
float clip_factor(const tensor& values, double norm_max);

struct term {
  float factor;
  tensor values;
};

/// Σ factor·values, added in the order given. There is at least one term, and all are alike in size
/// and device.
tensor weighted_sum(std::span<const term> terms);

tensor scaled(float factor, const tensor& values);

struct meeting {
  tensor middle;
  tensor their_change; ///< What takes the other vector there: the opposite of this one's move.
};

/// One pass over two vectors that are alike.
meeting meet_half_way(const tensor& own, const tensor& theirs);

} // namespace starling::kernels
