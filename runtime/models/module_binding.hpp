#pragma once

#include <vector>

#include <ATen/core/Tensor.h>

#include <starling/runtime/models/layout.hpp>

namespace starling {

/// Copies between a model's own tensors and the flat ones of the protocol.
class module_binding {
public:
  void add(const std::string& name, const at::Tensor& values, storage home);

  const layout& tensors() const { return layout_; }
  const std::vector<at::Tensor>& parameters() const { return of(storage::parameters); }

  void load(const weights& model);
  /// Zeroes the integer buffers, so that after a forward pass they hold its increments.
  void clear_counters();
  buffer_set buffers() const;

  /// One flat tensor on `where`, from the parameters or their gradients.
  static tensor flatten(const std::vector<at::Tensor>& parts, device where,
                        dtype type = dtype::float32);

private:
  const std::vector<at::Tensor>& of(storage home) const {
    return bound_[static_cast<size_t>(home)];
  }

  layout layout_;
  std::array<std::vector<at::Tensor>, 3> bound_;
};

at::Device to_torch(device where);

} // namespace starling
