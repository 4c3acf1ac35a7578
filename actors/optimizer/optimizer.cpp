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

  bool keeps_steps_sparse() const override { return parameters_.momentum == 0; }

  void forget(std::span<const uint32_t> indices) override {
    if (!velocity_.empty())
      kernels::clear(velocity_, indices);
  }

  void save(saved_state& out) const override { out.copy("sgd.velocity", velocity_); }

  void restore(const saved_state& in, const tensor& parameters) override {
    velocity_ = in.like("sgd.velocity", parameters);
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

  void save(saved_state& out) const override {
    out.copy("adamw.mean", mean_);
    out.copy("adamw.square_mean", square_mean_);
    out.put("adamw.steps", {parameters_.count - 1});
  }

  void restore(const saved_state& in, const tensor& parameters) override {
    mean_ = in.like("adamw.mean", parameters);
    square_mean_ = in.like("adamw.square_mean", parameters);
    parameters_.count = in.number("adamw.steps") + 1;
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

  void forget(std::span<const uint32_t> indices) override {
    kernels::clear(previous_change_, indices);
  }

  void save(saved_state& out) const override { out.copy("blend.change", previous_change_); }

  void restore(const saved_state& in, const tensor& parameters) override {
    previous_change_ = in.like("blend.change", parameters);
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
