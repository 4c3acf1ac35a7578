#pragma once

#include <cstddef>
#include <variant>
#include <vector>

#include <starling/kernels/device.hpp>

// The element-wise operations that each back end runs. Here are their arguments; their maths is in
// element_math.hpp.

namespace starling::kernels {

struct finite_operation {
  const float* values;
};

/// out = (accumulate ? out : 0) + Σ factors[r]·rows[r], added in order.
struct sum_operation {
  static constexpr int rows_max = 8;

  // Plain arrays, since device code cannot call std::array's members.
  const float* rows[rows_max]; // NOLINT(modernize-avoid-c-arrays)
  float factors[rows_max];     // NOLINT(modernize-avoid-c-arrays)
  int row_count;
  bool accumulate;
  float* out;
};

/// δ = (theirs − own)/2; next = own + δ; their_change = −δ.
struct half_way_operation {
  const float* own;
  const float* theirs;
  float* next;
  float* their_change;
};

/// What every update rule takes.
struct update_operands {
  const float* theta;
  const float* gradient;
  float* next;
  float gradient_factor;
  float scale;
  float lr;
  float weight_decay;
};

struct sgd_operation : update_operands {
  float* velocity; ///< Null without momentum.
  float momentum;
  float gradient_share; ///< 1 − dampening.
  bool looks_ahead;     ///< If so, the step mixes the gradient and the velocity by these weights.
  float direction_weight;
  float velocity_weight;
};

struct adamw_operation : update_operands {
  float* mean;
  float* square_mean;
  float beta1;
  float beta2;
  // 1 − beta loses digits in float32, so these four are computed in double first.
  float one_minus_beta1;
  float one_minus_beta2;
  float mean_correction;
  float root_correction;
  float eps;
};

struct blend_operation : update_operands {
  float* previous_change;
};

using operation = std::variant<finite_operation, sum_operation, half_way_operation, sgd_operation,
                               adamw_operation, blend_operation>;

/// An operation on the elements begin..end-1.
struct pass {
  operation work;
  size_t begin;
  size_t end;
};

/// Makes the passes in order, and returns whether all results are finite. Once one is not, the
/// later passes may be left out.
bool run(const std::vector<pass>& passes, device where);

/// Gives no verdict, so the host need not wait for a GPU.
void run_unchecked(const pass& work, device where);

} // namespace starling::kernels
