#pragma once

#include <starling/actors/algorithms/mixing/settings.hpp>
#include <starling/actors/faults/liar.hpp>
#include <starling/actors/server/pipeline.hpp>
#include <starling/config/cluster.hpp>
#include <starling/runtime/node/plan/optimizer_role.hpp>
#include <starling/runtime/training/models/learner.hpp>
#include <starling/runtime/transport/admission/hello.hpp>

namespace starling {

class safetensors_shards;

/// A cluster file that has been checked against its data and its model, with all that follows from
/// it worked out.
struct plan {
  config::document file;
  config::cluster cluster;
  workload task;
  layout tensors;
  training_settings training;
  std::shared_ptr<const gossip::settings> gossip; ///< Null with servers.
  fault_plan faults;
  int64_t eval_every = 1;
  std::optional<model_description> external;
  optimizer_role own_optimizer = optimizer_role::none;
  /// Where peers cannot take them from each other: a digest of the values that this one starts
  /// from.
  std::string first_values;
  std::string script_digest; ///< Of a TorchScript file, whose code no tensor shows.

  /// Whether its model is external, and not described yet. It then has no tensors.
  bool lacks_model() const { return tensors.empty(); }

  /// Completes such a plan. Throws `config::error`.
  void adopt(model_description described);

  /// Opens model.init. A failure, also of `action`, is a `config::error` about that key.
  void with_init(const std::function<void(const safetensors_shards&)>& action) const;
  /// What model.init holds. Throws `config::error`.
  weights read_init() const;

  /// The nodes with servers or peers.
  std::vector<config::node> hubs() const;

  /// The node of that name, or else those of that `count` group. Throws `config::error` for
  /// neither.
  std::vector<config::node> nodes_named(std::string_view name) const;

  /// Throws `config::error` if the node asks for a device that this machine lacks.
  placement place(const config::node& node) const;

  std::vector<wire::fact> facts() const;

  compression codecs() const { return {training.compressed, sizes_of(tensors).parameters}; }

  attack_surface surface() const {
    return {.seed = task.seed,
            .guard = training.guard,
            .filter = {cluster.worker, training.compressed, sizes_of(tensors).parameters},
            .sends_gradients = cluster.worker.local_steps == 1 && !gossip && !external};
  }
};

/// Loads the data too. Throws `config::error`.
plan make_plan(config::document file, const brought_task& brought = {});

} // namespace starling
