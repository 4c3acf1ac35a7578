#pragma once

#include <starling/actors/algorithms/aggregation/robust_aggregation.hpp>
#include <starling/actors/algorithms/codecs/compression.hpp>
#include <starling/actors/algorithms/staleness/rule.hpp>
#include <starling/actors/algorithms/staleness/sampler.hpp>

namespace starling {

/// Where the optimizer steps.
enum class update_site : uint8_t {
  server,   ///< Workers get models.
  replicas, ///< Workers get aggregates, and each steps an optimizer of its own.
};

/// The algorithm of a run: its choice for each stage of the pipeline.
struct training_settings {
  rule_factory make_rule;
  robust_aggregation aggregation;
  config::optimizer_table optimizer;
  int workers = 1;
  int64_t steps = 1;
  bool workers_have_momentum = false;
  bool compensates_momentum = false;
  compression::settings compressed;
  int64_t local_steps = 1;
  std::optional<sampler::settings> sample;
  trained_tensors parts;
  update_site site = update_site::server;
  size_t frozen_values = 0; ///< So many more may come to train at the replicas.

  /// All but what depends on the data and the model: `steps`, turns and the sizes of tensors.
  static training_settings read(config::document& file, const config::cluster& cluster);
};

} // namespace starling
