#pragma once

#include <starling/runtime/node/workload/learner.hpp>
#include <starling/runtime/training/models/module_binding.hpp>

namespace starling {

/// A model that LibTorch computes.
class network {
public:
  virtual ~network() = default;

  /// Binds the model's tensors, which still have their initial values.
  virtual module_binding bind() = 0;
  /// Anything random in it follows from the seed.
  virtual at::Tensor predict(const at::Tensor& inputs, bool trains, uint64_t seed) = 0;
};

/// A built-in model. Its weights are those of the seed, drawn as PyTorch's layers draw theirs.
std::shared_ptr<network> make_network(const workload& task, at::Device where);

/// The file that model.path names. It is tried on `sample`, a batch of the task's inputs. Throws
/// `std::runtime_error`.
std::shared_ptr<network> load_torchscript(const workload& task, const at::Tensor& sample);

} // namespace starling
