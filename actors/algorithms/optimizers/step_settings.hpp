#pragma once

#include <optional>
#include <string>
#include <vector>

#include <starling/kernels/layout.hpp>
#include <starling/kernels/sparse.hpp>
#include <starling/kernels/update.hpp>

// What an application's loop says about the step that its gradient is for.

namespace starling {

/// The trainable tensors of an application's model. A built-in model has none, and is stepped
/// whole.
struct trained_tensors {
  std::vector<slice> tensors;
  size_t groups = 0; ///< Of an optimizer that is carried to the server.
};

/// One parameter group of `torch.optim.SGD` or `AdamW`, as its scheduler has set it for a step.
struct group_settings {
  double lr = 0;
  double weight_decay = 0;
  double momentum = 0; ///< AdamW's first beta.
  double dampening = 0;
  double nesterov = 0; ///< 0 or 1.
  double beta2 = 0;
  double eps = 0;
};

struct step_settings {
  std::vector<group_settings> groups; ///< None, unless the optimizer is carried.
  std::vector<int64_t> unused;        ///< The tensors that have no gradient, in rising order.

  /// Empty for a built-in model.
  tensor encode() const;
  /// Nothing unless it is sound, and for such a model.
  static std::optional<step_settings> decode(const tensor& numbers, const trained_tensors& parts);
  static size_t bytes_max(const trained_tensors& parts);

  /// For an update of several gradients: the groups of the first, and as unused what at most
  /// `faulty` have used, so that liars can neither freeze a tensor nor have an idle one decay.
  static step_settings common(std::span<const step_settings> all, int faulty = 0);

  /// One for each tensor, or else one for all `size` values. A group's `lr` is its factor.
  std::vector<kernels::segment> segments(const trained_tensors& parts, size_t size,
                                         double weight_decay) const;
  /// The group of each of those, or none.
  std::vector<group_settings> by_tensor(const trained_tensors& parts) const;
};

/// Why an order to set the learning rate cannot be followed, if so.
std::optional<std::string> objection_to_lr(double lr, const trained_tensors& parts);

/// Each value times its segment's `lr_factor`, and without those of inactive segments.
sparse_vector paced(const sparse_vector& step, std::span<const kernels::segment> segments);

/// Each value times its segment's `weight_decay`, and 0 in inactive segments.
tensor decay_of(const tensor& parameters, std::span<const kernels::segment> segments);

} // namespace starling
