#include <cmath>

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

template <class Operation>
std::optional<tensor> over_segments(const update& step, Operation op) {
  expect_like_theta(step, step.gradient);
  auto next =
      step.is_in_place ? step.theta : tensor::uninitialized(step.theta.size(), step.theta.where());
  op.theta = step.theta.data();
  op.gradient = step.gradient.data();
  op.next = next.mutable_data();
  op.gradient_factor = step.gradient_factor;
  op.scale = step.scale;
  size_t begin = 0;
  for (const auto& part : step.segments) {
    invariant(part.size <= next.size() - begin, "the segments lie within the model");
    op.lr = static_cast<float>(step.lr * part.lr_factor);
    op.weight_decay = part.weight_decay;
    const auto work = part.active ? operation{op} : operation{copy_of(step.theta, next)};
    if (!run(work, begin, begin + part.size, next.where()))
      return std::nullopt;
    begin += part.size;
  }
  invariant(begin == next.size(), "the segments cover the model");
  return next;
}

} // namespace

std::optional<tensor> sgd_step(const update& step, const sgd_parameters& sgd, tensor& velocity) {
  sgd_operation op{};
  op.velocity = sgd.momentum == 0 ? nullptr : state_data(step, velocity);
  op.momentum = static_cast<float>(sgd.momentum);
  op.gradient_share = static_cast<float>(1 - sgd.dampening);
  op.nesterov = sgd.nesterov;
  return over_segments(step, op);
}

std::optional<tensor> adamw_step(const update& step, const adamw_parameters& adamw, tensor& mean,
                                 tensor& square_mean) {
  adamw_operation op{};
  op.mean = state_data(step, mean);
  op.square_mean = state_data(step, square_mean);
  op.beta1 = static_cast<float>(adamw.beta1);
  op.beta2 = static_cast<float>(adamw.beta2);
  op.one_minus_beta1 = static_cast<float>(1 - adamw.beta1);
  op.one_minus_beta2 = static_cast<float>(1 - adamw.beta2);
  op.mean_correction = static_cast<float>(1 - std::pow(adamw.beta1, adamw.count));
  op.root_correction = static_cast<float>(std::sqrt(1 - std::pow(adamw.beta2, adamw.count)));
  op.eps = static_cast<float>(adamw.eps);
  return over_segments(step, op);
}

std::optional<tensor> blend_step(const update& step, tensor& previous_change) {
  blend_operation op{};
  op.previous_change = state_data(step, previous_change);
  return over_segments(step, op);
}

} // namespace starling::kernels
