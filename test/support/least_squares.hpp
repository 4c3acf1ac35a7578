#pragma once

#include <numeric>

#include <starling/runtime/node/plan/plan.hpp>

namespace starling::test {

/// The `linear` model on `regression` data, whose gradient it computes in plain loops. For a model
/// this small, LibTorch's overhead would be two thirds of a simulation's time. The first weights
/// and the scores still come from LibTorch.
class least_squares_learner : public learner {
public:
  /// Has `task` use this learner, if it is of that kind.
  static void adopt_for(workload& task) {
    if (task.model.kind != config::model_kind::linear || task.data->classes > 0)
      return;
    task.make_own = [module = std::shared_ptr(make_learner(task))](const workload& own,
                                                                   const placement&) {
      return std::make_unique<least_squares_learner>(own, module);
    };
  }

  least_squares_learner(workload task, std::shared_ptr<learner> module)
      : task_(std::move(task)), module_(std::move(module)) {}

  layout tensors() const override { return module_->tensors(); }
  weights initial_weights() override { return module_->initial_weights(); }

  contribution compute(int rank, const assignment& work) override {
    const auto theta = work.values.parameters.values(); // The weights, and then the bias.
    const auto& examples = task_.data->train;
    const int64_t width = task_.data->features();
    const auto rows = task_.rows_of(rank, work.batch);
    const auto count = static_cast<float>(rows.size());
    std::vector<float> gradient(theta.size());
    double loss = 0;
    for (const int64_t row : rows) {
      const float* inputs = &std::get<std::vector<float>>(examples.inputs)[row * width];
      const float error = std::inner_product(inputs, inputs + width, theta.begin(), theta.back()) -
                          examples.targets[row];
      const float slope = 2 * error / count;
      for (int64_t i = 0; i < width; ++i)
        gradient[i] += slope * inputs[i];
      gradient.back() += slope;
      loss += error * error / count;
    }
    return {.gradient = tensor::of(gradient), .examples = std::ssize(rows), .loss = loss};
  }

  std::optional<test_score> evaluate(const weights& model,
                                     const std::function<bool()>& gives_up) override {
    return module_->evaluate(model, gives_up);
  }

private:
  workload task_;
  std::shared_ptr<learner> module_;
};

} // namespace starling::test
