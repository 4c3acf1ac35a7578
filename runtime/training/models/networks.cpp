#include <cmath>
#include <utility>

#include <torch/nn/modules/batchnorm.h>
#include <torch/nn/modules/container/modulelist.h>
#include <torch/nn/modules/conv.h>
#include <torch/nn/modules/linear.h>

#include <starling/kernels/random.hpp>
#include <starling/runtime/training/models/networks.hpp>

namespace starling {
namespace {

namespace nn = torch::nn;

class built_in_network : public network, public nn::Module {
public:
  module_binding bind() override { return module_binding(*this); }

  at::Tensor predict(const at::Tensor& inputs, bool trains, uint64_t /*seed*/) override {
    train(trains);
    return forward(inputs);
  }

private:
  virtual at::Tensor forward(const at::Tensor& inputs) = 0;
};

/// Redraws a layer's weight and bias, uniform in ±1/√fan_in, from `draws` in place of LibTorch's
/// global generator.
template <class Layer>
Layer drawn(Layer layer, random_stream& draws) {
  const double bound = 1 / std::sqrt(static_cast<double>(layer->weight[0].numel()));
  for (const at::Tensor& parameter : layer->parameters())
    std::generate_n(parameter.mutable_data_ptr<float>(), parameter.numel(),
                    [&] { return static_cast<float>(draws.uniform(-bound, bound)); });
  return layer;
}

/// Linear layers with ReLU between them. With no hidden layer, it is the model `linear`.
class perceptron : public built_in_network {
public:
  perceptron(int64_t width, const std::vector<int64_t>& next_widths, random_stream& draws) {
    nn::ModuleList list;
    for (const int64_t next : next_widths)
      list->push_back(
          layers_.emplace_back(drawn(nn::Linear(std::exchange(width, next), next), draws)));
    register_module("layers", list);
  }

private:
  at::Tensor forward(const at::Tensor& inputs) override {
    auto x = layers_.front()(inputs.flatten(1));
    for (auto& layer : std::span(layers_).subspan(1))
      x = layer(x.relu());
    return x;
  }

  std::vector<nn::Linear> layers_;
};

/// Twice a 3×3 convolution, BatchNorm, ReLU and 2×2 max-pooling; then a linear layer.
class convolutional : public built_in_network {
public:
  convolutional(const std::vector<int64_t>& shape, int64_t outputs, random_stream& draws)
      : image_{-1, shape.size() == 3 ? shape[0] : 1, shape.end()[-2], shape.back()} {
    nn::ModuleList convolutions;
    nn::ModuleList norms;
    int64_t channels = image_[1];
    for (const int64_t next : {16, 32}) {
      const auto options = nn::Conv2dOptions(std::exchange(channels, next), next, 3);
      convolutions->push_back(convolutions_.emplace_back(
          drawn(nn::Conv2d(nn::Conv2dOptions(options).padding(1).bias(false)), draws)));
      norms->push_back(norms_.emplace_back(next));
    }
    register_module("convolutions", convolutions);
    register_module("norms", norms);
    head_ = register_module(
        "head", drawn(nn::Linear(channels * (image_[2] / 4) * (image_[3] / 4), outputs), draws));
  }

private:
  at::Tensor forward(const at::Tensor& inputs) override {
    auto x = inputs.view(image_);
    for (size_t block = 0; block < norms_.size(); ++block)
      x = at::max_pool2d(norms_[block](convolutions_[block](x)).relu(), 2);
    return head_(x.flatten(1));
  }

  std::vector<int64_t> image_;
  std::vector<nn::Conv2d> convolutions_;
  std::vector<nn::BatchNorm2d> norms_;
  nn::Linear head_{nullptr};
};

} // namespace

std::shared_ptr<network> make_network(const workload& task, at::Device where) {
  random_stream draws(task.seed, "initial weights");
  const int64_t outputs = std::max<int64_t>(1, task.data->classes);
  auto widths = task.model.hidden;
  widths.push_back(outputs);
  std::shared_ptr<built_in_network> made;
  if (task.model.kind == config::model_kind::cnn)
    made = std::make_shared<convolutional>(task.data->shape, outputs, draws);
  else
    made = std::make_shared<perceptron>(task.data->features(), widths, draws);
  made->to(where);
  return made;
}

} // namespace starling
