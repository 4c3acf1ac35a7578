#include <cmath>
#include <variant>
#include <vector>

#include <starling/kernels/invariant.hpp>
#include <starling/kernels/operations.hpp>
#include <starling/kernels/update.hpp>

namespace starling::kernels {
namespace {

void expect_like_theta(const update& step, const tensor& other) {
  invariant(other.size() == step.theta.size() && other.where() == step.theta.where(),
            "the tensors of an update are alike");
}

float* state_data(const update& step, tensor& state) {
  expect_like_theta(step, state);
  return state.mutable_data();
}

sum_operation copy_of(const tensor& from, tensor& to) {
  return {.rows = {from.data()}, .factors = {1}, .row_count = 1, .out = to.mutable_data()};
}

/// A late gradient is itself a kind of momentum, and the two together overshoot. So the velocity
/// decays over lag + 1 updates as much as it would in one, and a gradient moves the weights at once
/// by what its velocity would in the next 2·lag. Those updates each have the weight 1/lag under
/// sa_asgd, which the last factor turns into equal parts of one step.
void allow_for_lag(sgd_operation& op, const sgd_parameters& sgd, double lag) {
  const double decay = std::pow(sgd.momentum, 1 / (lag + 1));
  const double left_for_later = std::pow(decay, 2 * lag + (sgd.nesterov ? 1 : 0));
  const double whole_move = 1 / (1 - sgd.momentum) * lag / (lag + 1);
  op.momentum = static_cast<float>(decay);
  op.looks_ahead = true;
  op.direction_weight = static_cast<float>(whole_move * (1 - left_for_later) * (1 - sgd.dampening));
  op.velocity_weight = static_cast<float>(whole_move * left_for_later * (1 - decay));
}

/// `make` turns a segment's own parameters into its operation.
template <class Parameters, class Maker>
std::optional<tensor> over_segments(const update& step, std::span<const Parameters> own,
                                    Maker make) {
  expect_like_theta(step, step.gradient);
  invariant(own.size() == step.segments.size(), "each segment has its parameters");
  auto next =
      step.is_in_place ? step.theta : tensor::uninitialized(step.theta.size(), step.theta.where());
  std::vector<pass> passes;
  size_t begin = 0;
  size_t end = 0;
  for (size_t index = 0; index < own.size(); ++index) {
    auto part = step.segments[index];
    invariant(part.size <= next.size() - end, "the segments lie within the model");
    end += part.size;
    // A model has hundreds of tensors, most of them like the next, and each pass has a fixed cost.
    if (index + 1 < own.size()) {
      part.size = step.segments[index + 1].size;
      if (part == step.segments[index + 1] && own[index] == own[index + 1])
        continue;
    }
    auto op = make(own[index]);
    op.theta = step.theta.data();
    op.gradient = step.gradient.data();
    op.next = next.mutable_data();
    op.gradient_factor = step.gradient_factor;
    op.scale = step.scale;
    op.lr = static_cast<float>(step.lr * part.lr_factor);
    op.weight_decay = part.weight_decay;
    const auto work = part.active ? operation{op} : operation{copy_of(step.theta, next)};
    passes.push_back({.work = work, .begin = begin, .end = end});
    begin = end;
  }
  invariant(end == next.size(), "the segments cover the model");
  return run(passes, next.where()) ? std::optional(next) : std::nullopt;
}

} // namespace

std::optional<tensor> sgd_step(const update& step, const sgd_parameters& sgd, tensor& velocity) {
  return sgd_step(step, std::vector(step.segments.size(), sgd), velocity);
}

std::optional<tensor> sgd_step(const update& step, std::span<const sgd_parameters> sgd,
                               tensor& velocity) {
  return over_segments(step, sgd, [&](const sgd_parameters& own) {
    sgd_operation op{};
    op.velocity = own.momentum == 0 ? nullptr : state_data(step, velocity);
    op.momentum = static_cast<float>(own.momentum);
    op.gradient_share = static_cast<float>(1 - own.dampening);
    op.looks_ahead = own.nesterov;
    op.direction_weight = 1;
    op.velocity_weight = op.momentum;
    if (step.lag > 0 && own.momentum < 1)
      allow_for_lag(op, own, step.lag);
    return op;
  });
}

std::optional<tensor> adamw_step(const update& step, const adamw_parameters& adamw, tensor& mean,
                                 tensor& square_mean) {
  return adamw_step(step, std::vector(step.segments.size(), adamw), mean, square_mean);
}

std::optional<tensor> adamw_step(const update& step, std::span<const adamw_parameters> adamw,
                                 tensor& mean, tensor& square_mean) {
  return over_segments(step, adamw, [&](const adamw_parameters& own) {
    adamw_operation op{};
    op.mean = state_data(step, mean);
    op.square_mean = state_data(step, square_mean);
    op.beta1 = static_cast<float>(own.beta1);
    op.beta2 = static_cast<float>(own.beta2);
    op.one_minus_beta1 = static_cast<float>(1 - own.beta1);
    op.one_minus_beta2 = static_cast<float>(1 - own.beta2);
    op.mean_correction = static_cast<float>(1 - std::pow(own.beta1, own.count));
    op.root_correction = static_cast<float>(std::sqrt(1 - std::pow(own.beta2, own.count)));
    op.eps = static_cast<float>(own.eps);
    return op;
  });
}

std::optional<tensor> blend_step(const update& step, tensor& previous_change) {
  const std::vector<std::monostate> none(step.segments.size());
  return over_segments(step, std::span(none), [&](std::monostate) {
    blend_operation op{};
    op.previous_change = state_data(step, previous_change);
    return op;
  });
}

} // namespace starling::kernels
