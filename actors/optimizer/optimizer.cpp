#include <starling/actors/optimizer/optimizer.hpp>

namespace starling {
namespace {

tensor& zeroed_at_first(tensor& state, const kernels::update& update) {
  if (state.empty())
    state = tensor::zeros(update.theta.size(), update.theta.where());
  return state;
}

class sgd : public optimizer {
public:
  explicit sgd(kernels::sgd_parameters parameters) : parameters_(parameters) {}

  std::optional<tensor> step(const kernels::update& update) override {
    auto parameters = parameters_;
    if (parameters.momentum != 0 && velocity_.empty()) {
      zeroed_at_first(velocity_, update);
      parameters.dampening = 0; // As in PyTorch, the first gradient enters whole.
    }
    return kernels::sgd_step(update, parameters, velocity_);
  }

private:
  kernels::sgd_parameters parameters_;
  tensor velocity_;
};

class adamw : public optimizer {
public:
  explicit adamw(kernels::adamw_parameters parameters) : parameters_(parameters) {}

  std::optional<tensor> step(const kernels::update& update) override {
    auto next = kernels::adamw_step(update, parameters_, zeroed_at_first(mean_, update),
                                    zeroed_at_first(square_mean_, update));
    ++parameters_.count;
    return next;
  }

private:
  kernels::adamw_parameters parameters_;
  tensor mean_;
  tensor square_mean_;
};

class blending : public optimizer {
public:
  std::optional<tensor> step(const kernels::update& update) override {
    return kernels::blend_step(update, zeroed_at_first(previous_change_, update));
  }

private:
  tensor previous_change_;
};

} // namespace

std::unique_ptr<optimizer> make_optimizer(const config::optimizer_table& settings) {
  if (settings.kind == config::optimizer_kind::adamw)
    return std::make_unique<adamw>(kernels::adamw_parameters{
        .beta1 = settings.beta1, .beta2 = settings.beta2, .eps = settings.eps});
  return std::make_unique<sgd>(kernels::sgd_parameters{.momentum = settings.momentum,
                                                       .dampening = settings.dampening,
                                                       .nesterov = settings.nesterov});
}

std::unique_ptr<optimizer> make_blending_optimizer() {
  return std::make_unique<blending>();
}

} // namespace starling
