#pragma once

#include <functional>
#include <optional>
#include <string>

#include <starling/config/nodes.hpp>
#include <starling/kernels/device.hpp>

namespace starling {

/// Where a node computes.
struct placement {
  device modules; ///< PyTorch's forward and backward passes.
  device kernels; ///< Starling's own work: parameters, gradients and optimizer state.
  /// Why the kernels are on the CPU, if `auto` has seen a GPU and passed it over.
  std::string reason;
};

/// The GPUs of this machine, as PyTorch or Starling's kernels see them. They often differ, since
/// each has its own CUDA runtime and is compiled for its own list of GPUs.
struct visible_gpus {
  int count = 0;
  /// Tries a GPU, and returns why it cannot be used or else an empty text.
  std::function<std::string(device)> obstacle;
};

/// Without `pytorch`, the node runs no model. For `auto`, the GPU's number wraps round. Throws
/// `std::runtime_error` if a GPU that is asked for by name cannot be used.
placement place(const config::device_request& request, const visible_gpus& kernels,
                const std::optional<visible_gpus>& pytorch);

/// For a node in an application, whose model is on its device already.
placement place_beside(device model, const config::device_request& request,
                       const visible_gpus& kernels, const visible_gpus& pytorch);

visible_gpus gpus_of_kernels();

} // namespace starling
