#pragma once

#include <cstdint>
#include <optional>
#include <span>

#include <starling/kernels/tensor.hpp>

// Fused optimizer steps. Each makes one pass that clips and scales the gradient, decays the
// weights, advances the optimizer's state in place, writes a new snapshot and checks it. The old
// snapshot is left as it was, for whoever still holds it. The result is empty if the step
// overflowed, and the state is then spoilt.

namespace starling::kernels {

/// A run of parameters that share their settings: a parameter group, or one that went unused.
struct segment {
  size_t size = 0;
  float lr_factor = 1;
  float weight_decay = 0;
  bool active = true; ///< If not, its values and their state stay as they are.

  bool operator==(const segment&) const = default;
};

struct update {
  tensor theta;
  tensor gradient;
  std::span<const segment> segments; ///< In order, and covering theta.
  double lr = 0;
  float gradient_factor = 1; ///< Applied first, as clipping is.
  float scale = 1;           ///< The staleness weight s. With 1, the rules are PyTorch's.
  double lag = 0; ///< How many updates old gradients are, for SGD's momentum to allow for.
  bool is_in_place = false; ///< For a theta that nobody else holds: it is itself the result.
};

struct sgd_parameters {
  double momentum = 0;
  double dampening = 0;
  bool nesterov = false;

  bool operator==(const sgd_parameters&) const = default;
};

/// d = s·(g + decay·θ); b ← momentum·b + (1 − dampening)·d; θ − lr·b. Without momentum, `velocity`
/// (b) is not used and may be empty. With a `lag`, lag + 1 steps together act as one of these.
std::optional<tensor> sgd_step(const update& step, const sgd_parameters& sgd, tensor& velocity);
/// With parameters for each segment.
std::optional<tensor> sgd_step(const update& step, std::span<const sgd_parameters> sgd,
                               tensor& velocity);

struct adamw_parameters {
  double beta1 = 0;
  double beta2 = 0;
  double eps = 0;
  int64_t count = 1; ///< Of steps, this one included.

  bool operator==(const adamw_parameters&) const = default;
};

/// AdamW (Loshchilov and Hutter, 2019), with s on the decay and on the first moment.
std::optional<tensor> adamw_step(const update& step, const adamw_parameters& adamw, tensor& mean,
                                 tensor& square_mean);
std::optional<tensor> adamw_step(const update& step, std::span<const adamw_parameters> adamw,
                                 tensor& mean, tensor& square_mean);

/// Δ ← (1 − s)·Δ − lr·s·(g + decay·θ); θ + Δ.
std::optional<tensor> blend_step(const update& step, tensor& previous_change);

} // namespace starling::kernels
