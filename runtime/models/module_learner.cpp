#include <numeric>

#include <torch/csrc/autograd/autograd.h>

#include <starling/actors/faults/attack.hpp>
#include <starling/runtime/models/module_binding.hpp>
#include <starling/runtime/models/module_learner.hpp>
#include <starling/runtime/models/networks.hpp>

namespace starling {
namespace {

constexpr int64_t test_batch_size = 250;

class module_learner : public learner {
public:
  module_learner(workload task, placement where) : task_(std::move(task)), where_(where) {
    network_ = make_network(task_);
    network_->to(to_torch(where_.modules));
    for (const auto& item : network_->named_parameters())
      binding_.add(item.key(), item.value(), storage::parameters);
    for (const auto& item : network_->named_buffers())
      binding_.add(item.key(), item.value(),
                   item->is_floating_point() ? storage::real_buffers : storage::integer_buffers);
  }

  layout tensors() const override { return binding_.tensors(); }

  weights initial_weights() override {
    const module_learner unused(task_, {});
    return {.parameters = module_binding::flatten(unused.binding_.parameters(), {}),
            .buffers = unused.binding_.buffers()};
  }

  contribution compute(int rank, const assignment& work) override {
    binding_.load(work.values);
    binding_.clear_counters();
    network_->train();
    const auto rows = task_.dealer.value().batch(rank, work.batch);
    const auto loss = predict(task_.data->train, rows, work.flips_labels).loss;
    const auto gradients = torch::autograd::grad({loss}, binding_.parameters());
    return {.gradient = module_binding::flatten(gradients, where_.kernels),
            .buffers = binding_.buffers(),
            .examples = std::ssize(rows),
            .loss = loss.item<double>()};
  }

  std::optional<test_score> evaluate(const weights& model,
                                     const std::function<bool()>& gives_up) override {
    const torch::NoGradGuard no_gradients;
    binding_.load(model);
    network_->eval();
    const auto& test = task_.data->test;
    const bool has_classes = task_.data->classes > 0;
    double loss_sum = 0;
    double correct = 0;
    for (int64_t first = 0; first < test.size(); first += test_batch_size) {
      if (gives_up())
        return std::nullopt;
      std::vector<int64_t> rows(
          static_cast<size_t>(std::min(test_batch_size, test.size() - first)));
      std::iota(rows.begin(), rows.end(), first);
      const auto batch = predict(test, rows);
      loss_sum += batch.loss.item<double>() * static_cast<double>(rows.size());
      if (has_classes)
        correct += batch.outputs.argmax(1).eq(batch.targets).sum().item<double>();
    }
    const auto count = static_cast<double>(test.size());
    return test_score{.loss = loss_sum / count,
                      .accuracy = has_classes ? std::optional(correct / count) : std::nullopt};
  }

private:
  struct prediction {
    at::Tensor outputs;
    at::Tensor targets;
    at::Tensor loss; ///< The mean cross-entropy, or the mean squared error.
  };

  prediction predict(const example_set& from, std::span<const int64_t> rows,
                     bool flips_labels = false) {
    const auto& data = *task_.data;
    const auto inputs = torch::empty({std::ssize(rows), data.features()});
    auto targets = torch::empty({std::ssize(rows)});
    data.gather(from, rows, inputs.mutable_data_ptr<float>(), targets.mutable_data_ptr<float>());
    for (float& label :
         std::span(targets.mutable_data_ptr<float>(), flips_labels ? rows.size() : 0))
      label = static_cast<float>(flipped_label(static_cast<int64_t>(label), data.classes));
    const auto where = to_torch(where_.modules);
    const auto outputs = network_->forward(inputs.to(where));
    targets = targets.to(where, data.classes > 0 ? at::kLong : at::kFloat);
    return {.outputs = outputs,
            .targets = targets,
            .loss = data.classes > 0 ? at::cross_entropy_loss(outputs, targets)
                                     : at::mse_loss(outputs.squeeze(1), targets)};
  }

  workload task_;
  placement where_;
  std::shared_ptr<network> network_;
  module_binding binding_;
};

} // namespace

std::unique_ptr<learner> make_module_learner(const workload& task, placement where) {
  return std::make_unique<module_learner>(task, where);
}

} // namespace starling
