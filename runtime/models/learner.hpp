#pragma once

#include <memory>
#include <optional>

#include <starling/actors/trainer.hpp>
#include <starling/config/cluster.hpp>
#include <starling/runtime/data/dataset.hpp>
#include <starling/runtime/data/shards.hpp>
#include <starling/runtime/models/devices.hpp>
#include <starling/runtime/models/layout.hpp>

namespace starling {

/// What is being learnt, and from what.
struct workload {
  config::model_table model;
  uint64_t seed = 0;
  std::shared_ptr<const dataset> data; ///< Null for a synthetic model.
  std::optional<shards> dealer;
};

struct test_score {
  double loss = 0;
  std::optional<double> accuracy; ///< For classes, from 0 to 1.
};

/// A model and its data. No call depends on an earlier one, so any learner can serve any worker,
/// though only one thread at a time.
class learner {
public:
  virtual ~learner() = default;

  virtual layout tensors() const = 0;
  /// In host memory, and the same for a seed on every machine.
  virtual weights initial_weights() = 0;
  virtual contribution compute(int rank, const assignment& work) = 0;
  /// Nothing if there is no test set, or if `gives_up` says so along the way.
  virtual std::optional<test_score> evaluate(const weights& model,
                                             const std::function<bool()>& gives_up) = 0;
};

std::unique_ptr<learner> make_learner(const workload& task, placement where = {});

} // namespace starling
