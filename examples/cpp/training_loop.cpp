// A LibTorch loop as one node of training_loop.toml. It fits a line.

#include <iostream>

#include <torch/nn/modules/linear.h>

#include <starling/join.hpp>

int main() try {
  torch::nn::Linear model(8, 1);
  const auto truth = torch::linspace(-1, 1, 8).unsqueeze(1);

  auto worker = starling::join({.file = "training_loop.toml"}, *model);
  torch::manual_seed(worker.rank()); // So that each has data of its own.
  while (worker.running()) {
    const auto inputs = torch::randn({32, 8});
    const auto loss = torch::mse_loss(model(inputs), inputs.mm(truth));
    loss.backward();
    worker.step(loss.item<double>());
  }
  std::cout << "off by " << (model->weight.t() - truth).abs().max().item<double>() << '\n';
} catch (const std::exception& failure) {
  std::cerr << "error: " << failure.what() << '\n';
  return 1;
}
