#include <cmath>

#include <fmt/format.h>

#include <starling/actors/algorithms/codecs/soundness.hpp>
#include <starling/actors/algorithms/staleness/registry.hpp>
#include <starling/actors/algorithms/training_settings.hpp>

namespace starling {

training_settings training_settings::of_fragment(size_t index) const {
  const auto& all = streaming.value().fragments;
  const auto& own = all.at(index);
  auto narrowed = *this;
  narrowed.streaming.reset();
  narrowed.compressed.slices = own.slices;
  if (!parts.tensors.empty())
    narrowed.parts.tensors = own.slices;
  const auto size = static_cast<double>(all.back().place.first + all.back().place.size);
  for (auto* k : {&narrowed.compressed.keys.k, &narrowed.compressed.keys.download_k})
    if (k->amount >= 1) // A count is for the whole model.
      k->amount = std::ceil(k->amount * static_cast<double>(own.place.size) / size);
  return narrowed;
}

training_settings training_settings::read(config::document& file, const config::cluster& cluster) {
  const auto aggregation = robust_aggregation::read(config::rule_keys(file, cluster), cluster);
  auto make_rule = read_admission_rule(file, cluster, aggregation);
  if (cluster.protocol.min_workers.value_or(aggregation.rows_needed()) < aggregation.rows_needed())
    file.refuse(
        "protocol.min_workers",
        fmt::format("{} with f = {} needs {} workers; raise it, or remove it",
                    aggregation.rule().name(), aggregation.faulty(), aggregation.rows_needed()));
  if (cluster.protocol.global_batch && aggregation.is_on())
    file.refuse("protocol.global_batch",
                "needs every worker's gradient, which a robust rule must do without; remove it");
  refuse_unsound(file, cluster, aggregation);
  training_settings result{.make_rule = std::move(make_rule),
                           .aggregation = aggregation,
                           .optimizer = cluster.optimizer,
                           .workers = cluster.listed_trainers(),
                           .is_open = cluster.is_open(),
                           .workers_have_momentum = cluster.server_keeps_momentum(),
                           .compensates_momentum = cluster.protocol.compensates_momentum,
                           .compressed = compression::settings::of(cluster),
                           .local_steps = cluster.worker.local_steps};
  if (const auto examples = cluster.protocol.global_batch)
    result.batches_in_step =
        cluster.model.kind == config::model_kind::synthetic || cluster.model.is_external()
            ? *examples
            : *examples / cluster.data.batch;
  result.deals_batches =
      cluster.is_open() && !cluster.model.is_external() && !cluster.protocol.global_batch;
  if (cluster.is_sampled())
    result.sample = {.size = cluster.workers_asked(),
                     .seed = static_cast<uint64_t>(cluster.run.seed),
                     .turns = std::vector<int64_t>(static_cast<size_t>(cluster.workers()), 1)};
  if (const auto& worker = cluster.worker; cluster.streaming)
    result.streaming = {
        .keys = *cluster.streaming,
        .local_steps = worker.has_auto_steps ? std::nullopt : std::optional(worker.local_steps)};
  result.exchange = exchange_settings::read(file, cluster, result);
  return result;
}

} // namespace starling
