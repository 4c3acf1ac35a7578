#pragma once

#include <memory>
#include <optional>

#include <starling/actors/protocol/trainer.hpp>
#include <starling/config/cluster.hpp>
#include <starling/kernels/layout.hpp>
#include <starling/runtime/node/workload/dataset.hpp>
#include <starling/runtime/node/workload/shards.hpp>
#include <starling/runtime/node/workload/training_backend.hpp>

namespace starling {

/// What is being learnt, and from what.
struct workload {
  const training_backend* backend = nullptr;
  config::model_table model;
  uint64_t seed = 0;
  std::shared_ptr<const dataset> data; ///< Null for a synthetic model.
  std::optional<shards> dealer;
  /// Whether a gradient names the tensors that the batch did not use. It does not if a residual or
  /// a momentum may still change them.
  bool reports_unused = false;
  bool may_be_stale = false; ///< Whether the model may move while a gradient is computed.
  /// Makes an application's learner, which is used in place of `model`.
  std::function<std::unique_ptr<learner>(const workload&, const placement&)> make_own;

  bool has_common_batches = false; ///< If so, a batch is the same whoever computes it.

  /// The rows of a trainer's batch.
  std::vector<int64_t> rows_of(int rank, int64_t batch) const {
    return dealer.value().batch(has_common_batches ? 0 : rank, batch);
  }

  /// The seed for whatever a model draws while it computes a batch, such as dropout.
  uint64_t seed_of(int rank, int64_t batch) const;
};

/// What an application gives a simulation in place of the file's model, and maybe of its data.
struct brought_task {
  decltype(workload::make_own) make_learner;
  /// The dataset needs no inputs, only a target for each example. The targets' values matter only
  /// if `needs_classes`.
  std::function<dataset(bool needs_classes)> describe_data;
  /// Where its model is, once a learner has described that.
  std::function<device()> model_device;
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

std::unique_ptr<learner> make_learner(const workload& task, const placement& where = {});

} // namespace starling
