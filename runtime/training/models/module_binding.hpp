#pragma once

#include <map>
#include <vector>

#include <ATen/core/Tensor.h>

#include <starling/actors/protocol/trainer.hpp>
#include <starling/runtime/node/loop/buffer_changes.hpp>

namespace torch::nn {
class Module;
} // namespace torch::nn

namespace starling {

/// Copies between a model's own tensors and the flat ones of the protocol.
class module_binding {
public:
  module_binding() = default;
  explicit module_binding(const torch::nn::Module& model);

  // Both throw `std::runtime_error`, with the name, for a tensor that cannot be shared.
  void add_parameter(const std::string& name, const at::Tensor& values);
  void add_buffer(const std::string& name, const at::Tensor& values);
  /// Declares the module with this prefix a norm layer: see `buffer_state::norm_momenta`.
  void set_momentum(const std::string& prefix, double share) { momenta_[prefix] = share; }

  const layout& tensors() const { return layout_; }
  /// The parameters that train.
  const std::vector<at::Tensor>& parameters() const { return of(storage::parameters); }
  const std::vector<std::pair<std::string, at::Tensor>>& frozen() const { return frozen_; }
  /// The JSON that `model_description` reads.
  std::string description() const;

  /// Both are copies in host memory.
  weights values() const;
  buffer_state buffers() const;
  void load(const weights& model);
  /// As `load`, but float32 parameters on the CPU become views of `model`. They must not be written
  /// to, nor be used once `model` is gone.
  void borrow(const weights& model);

  /// `gradients` has one for each parameter, undefined if the parameter was not used.
  contribution flat_gradient(const std::vector<at::Tensor>& gradients, device where) const;
  /// As `flat_gradient`, with the `buffer_changes` of one batch since `loaded`.
  contribution contribution_of(const std::vector<at::Tensor>& gradients, const buffer_set& loaded,
                               device where, bool may_be_stale) const;

private:
  const std::vector<at::Tensor>& of(storage home) const {
    return bound_[static_cast<size_t>(home)];
  }

  void load(const weights& model, storage home);
  void add(const std::string& name, const at::Tensor& values, storage home);

  layout layout_;
  std::array<std::vector<at::Tensor>, 3> bound_;
  std::map<const void*, size_t> places_; ///< Each tensor's index in `layout_`, by its identity.
  std::vector<std::pair<std::string, at::Tensor>> frozen_;
  std::map<std::string, double> momenta_;
};

tensor flat_copy(const at::Tensor& values, device where);

at::Device to_torch(device where);
device from_torch(at::Device where);

} // namespace starling
