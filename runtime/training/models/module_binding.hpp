#pragma once

#include <map>
#include <vector>

#include <ATen/core/Tensor.h>

#include <starling/actors/protocol/trainer.hpp>
#include <starling/kernels/layout.hpp>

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
  /// The share of its running statistics that the module with this prefix replaces in a batch.
  /// Without one, or with 0, they are taken to be the mean of all batches.
  void set_momentum(const std::string& prefix, double share) { momenta_[prefix] = share; }

  const layout& tensors() const { return layout_; }
  /// Those that train.
  const std::vector<at::Tensor>& parameters() const { return of(storage::parameters); }
  const std::vector<std::pair<std::string, at::Tensor>>& frozen() const { return frozen_; }
  /// As `model_description` reads it.
  std::string description() const;

  /// In host memory.
  weights values() const;
  void load(const weights& model);
  /// The same, but float32 parameters on the CPU become views of `model`. They must not be written
  /// to, nor be used once it is gone.
  void borrow(const weights& model);

  /// With a gradient for each parameter, undefined if it was not used, and with what forward passes
  /// have done to the buffers since `loaded`. `may_be_stale` if the shared ones may have moved
  /// meanwhile.
  contribution contribution_of(const std::vector<at::Tensor>& gradients, const buffer_set& loaded,
                               device where, bool may_be_stale) const;

private:
  const std::vector<at::Tensor>& of(storage home) const {
    return bound_[static_cast<size_t>(home)];
  }

  void load(const weights& model, storage home);
  void add(const std::string& name, const at::Tensor& values, storage home);
  buffer_set changes_since(const buffer_set& loaded, bool may_be_stale) const;

  layout layout_;
  std::array<std::vector<at::Tensor>, 3> bound_;
  std::map<const void*, size_t> places_; ///< In `layout_`, by the tensor's identity.
  std::vector<std::pair<std::string, at::Tensor>> frozen_;
  std::map<std::string, double> momenta_;
};

tensor flat_copy(const at::Tensor& values, device where);

at::Device to_torch(device where);
device from_torch(at::Device where);

} // namespace starling
