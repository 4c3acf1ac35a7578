#pragma once

#include <torch/nn/module.h>

#include <starling/runtime/models/learner.hpp>

namespace starling {

/// A built-in model. Its weights are those of the seed, drawn as PyTorch's layers draw theirs.
class network : public torch::nn::Module {
public:
  virtual at::Tensor forward(at::Tensor inputs) = 0;
};

std::shared_ptr<network> make_network(const workload& task);

} // namespace starling
