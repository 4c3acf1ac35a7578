#pragma once

#include <starling/actors/algorithms/mixing/settings.hpp>
#include <starling/actors/algorithms/training_settings.hpp>
#include <starling/actors/faults/liar.hpp>
#include <starling/actors/protocol/observer.hpp>
#include <starling/config/cluster.hpp>
#include <starling/runtime/node/plan/optimizer_role.hpp>
#include <starling/runtime/node/workload/learner.hpp>
#include <starling/runtime/system/facts.hpp>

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
  std::optional<device> model_device; ///< Of an application's model in this process.
  optimizer_role own_optimizer = optimizer_role::none;
  /// A digest of this peer's initial weights, if peers must agree on them and cannot copy them.
  std::string first_values;
  std::string script_digest; ///< Of a TorchScript file, whose code no tensor shows.

  /// Whether its model is external, and not described yet. It then has no tensors.
  bool lacks_model() const { return tensors.empty(); }

  /// Completes a plan that lacks its model. Throws `config::error`.
  void adopt(model_description described);

  /// The same for a forecast: with one tensor of that size, under `attach`.
  void adopt_stand_in(int64_t parameters);

  /// Opens model.init. A failure, also of `action`, is a `config::error` about that key.
  void with_init(const std::function<void(const safetensors_shards&)>& action) const;
  /// What model.init holds. Throws `config::error`.
  weights read_init() const;

  /// The nodes with servers or peers, which own a model.
  std::vector<config::node> owner_nodes() const;

  /// Whether the node's workers sum fragments, for which the others must reach it. A run that one
  /// command starts needs no addresses for that.
  bool owns_fragments(const config::node& spec, bool is_local_run) const;

  /// Those with servers or peers, and those that own fragments.
  std::vector<config::node> listening_nodes(bool is_local_run) const;

  /// Whether the file lists all nodes, and they meet on a loopback address.
  bool is_on_one_machine() const;

  /// The node of that name, or else those of that group: of an open one, the first. Throws
  /// `config::error` for neither.
  std::vector<config::node> nodes_named(std::string_view name) const;

  /// Throws `config::error` if the node asks for a device that this machine lacks.
  placement place(const config::node& node) const;

  /// What all nodes of a run must have in common.
  std::vector<fact> facts() const;

  compression codecs() const { return {training.compressed, sizes_of(tensors).parameters}; }

  attack_surface surface() const;
};

/// Loads the data too. Throws `config::error`.
plan make_plan(config::document file, const training_backend& backend,
               const brought_task& brought = {});

} // namespace starling
