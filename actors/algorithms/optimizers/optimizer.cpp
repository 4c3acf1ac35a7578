#include <algorithm>

#include <starling/actors/algorithms/optimizers/optimizer.hpp>

namespace starling {
namespace {

tensor& zeroed_at_first(tensor& state, const kernels::update& update) {
  if (state.empty())
    state = tensor::zeros(update.theta.size(), update.theta.where());
  return state;
}

/// PyTorch counts the steps of each tensor by itself, and one without a gradient takes none.
class step_counts {
public:
  /// How many of the steps so far the segment has sat out.
  int64_t missed(size_t segment) const { return segment < missed_.size() ? missed_[segment] : 0; }

  void count(std::span<const kernels::segment> segments) {
    for (size_t index = 0; index < segments.size(); ++index) {
      if (segments[index].active)
        continue;
      missed_.resize(segments.size());
      ++missed_[index];
    }
    ++steps;
  }

  void save(saved_state& out, const std::string& prefix) const {
    out.put(prefix + "steps", {steps});
    out.put(prefix + "missed", missed_);
  }

  void restore(const saved_state& in, const std::string& prefix) {
    steps = in.count(prefix + "steps");
    missed_ = in.counts(prefix + "missed");
  }

  int64_t steps = 0;

private:
  std::vector<int64_t> missed_;
};

class sgd : public optimizer {
public:
  explicit sgd(kernels::sgd_parameters parameters) : parameters_{parameters} {}

  void tune(std::vector<group_settings> by_segment) override {
    if (by_segment.empty())
      return;
    parameters_.resize(by_segment.size());
    std::ranges::transform(by_segment, parameters_.begin(), [](const group_settings& own) {
      return kernels::sgd_parameters{own.momentum, own.dampening, own.nesterov != 0};
    });
  }

  std::optional<tensor> step(const kernels::update& update) override {
    auto parameters = parameters_;
    parameters.resize(update.segments.size(), parameters_.front());
    if (!keeps_steps_sparse()) {
      zeroed_at_first(velocity_, update);
      for (size_t index = 0; index < parameters.size(); ++index)
        if (counts_.missed(index) == counts_.steps)
          parameters[index].dampening = 0; // As in PyTorch, the first gradient enters whole.
      counts_.count(update.segments);
    }
    return kernels::sgd_step(update, parameters, velocity_);
  }

  bool keeps_steps_sparse() const override {
    return std::ranges::all_of(parameters_, [](const auto& own) { return own.momentum == 0; });
  }

  void forget(std::span<const uint32_t> indices) override {
    if (!velocity_.empty())
      kernels::clear(velocity_, indices);
  }

  void save(saved_state& out) const override {
    out.copy("sgd.velocity", velocity_);
    if (!velocity_.empty())
      counts_.save(out, "sgd.");
  }

  void restore(const saved_state& in, const tensor& parameters) override {
    velocity_ = in.like("sgd.velocity", parameters);
    counts_.restore(in, "sgd.");
    if (!velocity_.empty()) // A checkpoint need not have the count.
      counts_.steps = std::max<int64_t>(counts_.steps, 1);
  }

private:
  std::vector<kernels::sgd_parameters> parameters_; ///< One for all segments, or one for each.
  step_counts counts_;
  tensor velocity_;
};

class adamw : public optimizer {
public:
  explicit adamw(kernels::adamw_parameters parameters) : parameters_{parameters} {}

  void tune(std::vector<group_settings> by_segment) override {
    if (by_segment.empty())
      return;
    parameters_.resize(by_segment.size());
    std::ranges::transform(by_segment, parameters_.begin(), [](const group_settings& own) {
      return kernels::adamw_parameters{own.momentum, own.beta2, own.eps};
    });
  }

  std::optional<tensor> step(const kernels::update& update) override {
    auto parameters = parameters_;
    parameters.resize(update.segments.size(), parameters_.front());
    for (size_t index = 0; index < parameters.size(); ++index)
      parameters[index].count = counts_.steps - counts_.missed(index) + 1;
    counts_.count(update.segments);
    return kernels::adamw_step(update, parameters, zeroed_at_first(mean_, update),
                               zeroed_at_first(square_mean_, update));
  }

  void save(saved_state& out) const override {
    out.copy("adamw.mean", mean_);
    out.copy("adamw.square_mean", square_mean_);
    counts_.save(out, "adamw.");
  }

  void restore(const saved_state& in, const tensor& parameters) override {
    mean_ = in.like("adamw.mean", parameters);
    square_mean_ = in.like("adamw.square_mean", parameters);
    counts_.restore(in, "adamw.");
  }

private:
  std::vector<kernels::adamw_parameters> parameters_; ///< One for all segments, or one for each.
  step_counts counts_;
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

std::optional<tensor> own_step(optimizer& stepper, const config::optimizer_table& keys,
                               const trained_tensors& parts, const step_settings& how,
                               kernels::update update) {
  const auto segments = how.segments(parts, update.theta.size(), keys.weight_decay);
  update.segments = segments;
  if (keys.clip)
    update.gradient_factor = kernels::clip_factor(update.gradient, *keys.clip);
  return stepper.step(update);
}

std::unique_ptr<optimizer> make_blending_optimizer() {
  return std::make_unique<blending>();
}

} // namespace starling
