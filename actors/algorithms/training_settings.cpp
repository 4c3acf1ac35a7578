#include <fmt/format.h>

#include <starling/actors/algorithms/codecs/soundness.hpp>
#include <starling/actors/algorithms/staleness/registry.hpp>
#include <starling/actors/algorithms/training_settings.hpp>

namespace starling {

training_settings training_settings::read(config::document& file, const config::cluster& cluster) {
  const auto aggregation = robust_aggregation::read(config::rule_keys(file, cluster), cluster);
  auto make_rule = read_admission_rule(file, cluster, aggregation);
  if (cluster.protocol.min_workers.value_or(aggregation.rows_needed()) < aggregation.rows_needed())
    file.refuse(
        "protocol.min_workers",
        fmt::format("{} with f = {} needs {} workers; raise it, or remove it",
                    aggregation.rule().name(), aggregation.faulty(), aggregation.rows_needed()));
  refuse_unsound(file, cluster, aggregation);
  training_settings result{.make_rule = std::move(make_rule),
                           .aggregation = aggregation,
                           .optimizer = cluster.optimizer,
                           .workers = cluster.trainers(),
                           .workers_have_momentum = cluster.server_keeps_momentum(),
                           .compensates_momentum = cluster.protocol.compensates_momentum,
                           .compressed = compression::settings::of(cluster),
                           .local_steps = cluster.worker.local_steps};
  if (cluster.is_sampled())
    result.sample = {.size = cluster.workers_asked(),
                     .seed = static_cast<uint64_t>(cluster.run.seed),
                     .turns = std::vector<int64_t>(static_cast<size_t>(cluster.workers()), 1)};
  return result;
}

} // namespace starling
