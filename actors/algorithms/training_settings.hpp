#pragma once

#include <starling/actors/algorithms/aggregation/robust_aggregation.hpp>
#include <starling/actors/algorithms/codecs/compression.hpp>
#include <starling/actors/algorithms/exchange_settings.hpp>
#include <starling/actors/algorithms/staleness/rule.hpp>
#include <starling/actors/algorithms/staleness/sampler.hpp>
#include <starling/actors/algorithms/stream_settings.hpp>

namespace starling {

/// Where the optimizer steps.
enum class update_site : uint8_t {
  server,   ///< Workers get models.
  replicas, ///< Workers get aggregates, and each steps an optimizer of its own.
};

constexpr int64_t endless = int64_t{1} << 40U;

/// The algorithm of a run: its choice for each stage of the pipeline.
struct training_settings {
  rule_factory make_rule;
  robust_aggregation aggregation;
  config::optimizer_table optimizer;
  int workers = 1;      ///< That the file lists.
  bool is_open = false; ///< Others may join.
  int64_t steps = 1;    ///< `endless` if the run ends when its scripts' loops do.
  bool workers_have_momentum = false;
  bool compensates_momentum = false;
  compression::settings compressed;
  int64_t local_steps = 1;
  std::optional<sampler::settings> sample;
  trained_tensors parts;
  update_site site = update_site::server;
  size_t frozen_values = 0; ///< So many more may come to train at the replicas.
  /// Not 0 if each step has a global batch, which the workers share out. A script's loop knows the
  /// size of its own batches, so for it this counts examples.
  int64_t batches_in_step = 0;
  bool deals_batches = false; ///< The server picks each batch of a built-in trainer.
  /// If set, the run ends after so many gradients, and `steps` is only the most that it can take.
  std::optional<int64_t> gradients;
  exchange_settings exchange;
  std::optional<stream_settings> streaming;

  bool lets_workers_own() const { return exchange.is_partitioned && !aggregation.is_on(); }

  /// Under streaming: the settings for one fragment, as if that were the whole model.
  training_settings of_fragment(size_t index) const;

  /// All but what depends on the data and the model: `steps`, turns and the sizes of tensors.
  static training_settings read(config::document& file, const config::cluster& cluster);
};

} // namespace starling
