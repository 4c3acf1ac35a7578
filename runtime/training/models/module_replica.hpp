#pragma once

#include <starling/actors/protocol/trainer.hpp>
#include <starling/runtime/node/loop/buffer_changes.hpp>
#include <starling/runtime/node/plan/init_weights.hpp>

namespace torch::nn {
class Module;
} // namespace torch::nn

namespace starling {

class module_binding;

/// The model of a C++ loop, in the flat tensors that `loop_driver` takes. This header keeps
/// LibTorch out of the code that includes it.
class module_replica {
public:
  /// Throws `config::error` for a model that cannot be trained or shared.
  explicit module_replica(const torch::nn::Module& model);

  std::string description() const;
  std::vector<frozen_tensor> frozen() const;
  device where() const;
  weights values() const;
  buffer_state buffers() const;

  /// The parameters' gradients, on that device. Throws `config::error` if there are none.
  contribution gradient(device target) const;
  void zero_grad();
  void load(const weights& model);

private:
  std::shared_ptr<module_binding> binding_;
};

} // namespace starling
