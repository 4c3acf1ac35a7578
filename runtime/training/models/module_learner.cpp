#include <numeric>

#include <torch/csrc/autograd/autograd.h>

#include <starling/actors/algorithms/attacks/attack.hpp>
#include <starling/runtime/training/models/devices.hpp>
#include <starling/runtime/training/models/module_learner.hpp>
#include <starling/runtime/training/models/networks.hpp>

namespace starling {
namespace {

constexpr int64_t test_batch_size = 250;

class module_learner : public learner {
public:
  module_learner(workload task, placement where)
      : task_(std::move(task)), where_(std::move(where)) {
    network_ = is_scripted()
                   ? load_torchscript(
                         task_, batch_of(task_.data->train, task_.dealer.value().batch(0, 0)).first)
                   : make_network(task_, to_torch(where_.modules));
    binding_ = network_->bind();
  }

  layout tensors() const override { return binding_.tensors(); }

  weights initial_weights() override { return module_learner(task_, {}).binding_.values(); }

  contribution compute(int rank, const assignment& work) override {
    take(work.values);
    const auto rows = task_.rows_of(rank, work.batch);
    auto [inputs, targets] = batch_of(task_.data->train, rows);
    if (work.flips_labels)
      targets = flipped_label(targets, task_.data->classes);
    const auto loss =
        loss_of(network_->predict(inputs, true, task_.seed_of(rank, work.batch)), targets);
    const auto gradients =
        torch::autograd::grad({loss}, binding_.parameters(), {}, {}, false, true);
    auto result = binding_.contribution_of(gradients, work.values.buffers, where_.kernels,
                                           task_.may_be_stale);
    result.examples = std::ssize(rows);
    result.loss = loss.item<double>();
    if (!task_.reports_unused)
      result.how.unused.clear();
    return result;
  }

  std::optional<test_score> evaluate(const weights& model,
                                     const std::function<bool()>& gives_up) override {
    const torch::NoGradGuard no_gradients;
    take(model);
    const auto& test = task_.data->test;
    if (test.size() == 0)
      return std::nullopt;
    const bool has_classes = task_.data->classes > 0;
    double loss_sum = 0;
    double correct = 0;
    for (int64_t first = 0; first < test.size(); first += test_batch_size) {
      if (gives_up())
        return std::nullopt;
      std::vector<int64_t> rows(
          static_cast<size_t>(std::min(test_batch_size, test.size() - first)));
      std::iota(rows.begin(), rows.end(), first);
      const auto [inputs, targets] = batch_of(test, rows);
      const auto outputs = network_->predict(inputs, false, task_.seed_of(-1, first));
      loss_sum += loss_of(outputs, targets).item<double>() * static_cast<double>(rows.size());
      if (has_classes)
        correct += outputs.argmax(1).eq(targets).sum().item<double>();
    }
    const auto count = static_cast<double>(test.size());
    return test_score{.loss = loss_sum / count,
                      .accuracy = has_classes ? std::optional(correct / count) : std::nullopt};
  }

private:
  bool is_scripted() const { return task_.model.kind == config::model_kind::torchscript; }

  /// A script may write to its parameters, as an embedding with max_norm does. And a module on a
  /// GPU needs parameters of its own there.
  void take(const weights& model) {
    if (is_scripted() || where_.modules.is_cuda())
      binding_.load(model);
    else
      binding_.borrow(model);
  }

  /// The inputs and the targets.
  std::pair<at::Tensor, at::Tensor> batch_of(const example_set& from,
                                             std::span<const int64_t> rows) const {
    const auto& data = *task_.data;
    auto shape = data.shape;
    shape.insert(shape.begin(), std::ssize(rows));
    const auto inputs = torch::empty(shape);
    const auto targets = torch::empty({std::ssize(rows)});
    data.gather(from, rows, inputs.mutable_data_ptr<float>(), targets.mutable_data_ptr<float>());
    const auto where = to_torch(where_.modules);
    return {inputs.to(where, data.has_integer_inputs && is_scripted() ? at::kLong : at::kFloat),
            targets.to(where, data.classes > 0 ? at::kLong : at::kFloat)};
  }

  /// The mean cross-entropy, or the mean squared error.
  at::Tensor loss_of(const at::Tensor& outputs, const at::Tensor& targets) const {
    return task_.data->classes > 0 ? at::cross_entropy_loss(outputs, targets)
                                   : at::mse_loss(outputs.reshape({-1}), targets);
  }

  workload task_;
  placement where_;
  std::shared_ptr<network> network_;
  module_binding binding_;
};

} // namespace

std::unique_ptr<learner> make_module_learner(const workload& task, const placement& where) {
  load_cuda_support();
  return std::make_unique<module_learner>(task, where);
}

} // namespace starling
