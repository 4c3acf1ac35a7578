#include <algorithm>

#include <starling/kernels/random.hpp>
#include <starling/kernels/vector_math.hpp>
#include <starling/runtime/node/workload/learner.hpp>

namespace starling {
namespace {

/// Minimises ‖θ‖²/2, whose gradient is a copy of θ. That costs the memory and the traffic of a real
/// model of its size and next to nothing else, and a value damaged on the way changes the result.
class synthetic_learner : public learner {
public:
  synthetic_learner(const workload& task, device where)
      : size_(task.model.parameters), seed_(task.seed), where_(where) {}

  layout tensors() const override { return {{.name = "weight", .shape = {size_}}}; }

  weights initial_weights() override {
    auto values = tensor::uninitialized(static_cast<size_t>(size_));
    random_stream draws(seed_, "initial weights");
    std::generate_n(values.mutable_data(), size_,
                    [&] { return static_cast<float>(draws.uniform(-1, 1)); });
    return {.parameters = values};
  }

  contribution compute(int /*rank*/, const assignment& work) override {
    return {.gradient = kernels::scaled(1, work.values.parameters.to(where_)), .examples = 1};
  }

  std::optional<test_score> evaluate(const weights& /*model*/,
                                     const std::function<bool()>& /*gives_up*/) override {
    return std::nullopt;
  }

private:
  int64_t size_;
  uint64_t seed_;
  device where_;
};

} // namespace

uint64_t workload::seed_of(int rank, int64_t batch) const {
  return random_stream(seed, "draws of trainer " + std::to_string(has_common_batches ? 0 : rank),
                       static_cast<uint64_t>(batch))
      .bits();
}

std::unique_ptr<learner> make_learner(const workload& task, const placement& where) {
  if (task.make_own)
    return task.make_own(task, where);
  if (task.model.kind == config::model_kind::synthetic)
    return std::make_unique<synthetic_learner>(task, where.kernels);
  return task.backend->make_module_learner(task, where);
}

} // namespace starling
