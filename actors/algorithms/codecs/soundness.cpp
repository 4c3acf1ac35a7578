#include <utility>

#include <fmt/format.h>

#include <starling/actors/algorithms/codecs/soundness.hpp>

namespace starling {
namespace {

using enum config::codec_kind;

void add_codec_cautions(std::vector<caution>& all, const config::cluster& cluster,
                        const robust_aggregation& aggregation, size_t parameters) {
  const auto& keys = cluster.compression;
  const bool is_robust = aggregation.rule().is_robust();
  if (keys.kind == local_topk && !keys.keeps_residual)
    all.push_back({"compression.error_feedback",
                   "what top-k leaves out is then lost, which costs accuracy; remove this key"});
  if (keys.kind == sketch && std::cmp_greater_equal(keys.rows * keys.columns, parameters))
    all.push_back({"compression.columns",
                   fmt::format("rows x columns is no less than the model's {} parameters, so "
                               "nothing is saved; lower it",
                               parameters)});
  if (is_robust && (keys.selects_at_workers() || keys.kind == sign))
    all.push_back({"compression.kind",
                   "honest updates then lie far apart, which leaves a liar room, and no rule can "
                   R"(check a residual; "true_topk" and "int8" keep the guarantee)"});
  if (is_robust && keys.kind == sketch)
    all.push_back({"compression.kind",
                   "the rule's guarantee covers the tables, not the step that is read from them; "
                   R"("true_topk" and "int8" keep it)"});
  if (keys.is_sparse() && cluster.replication.byzantine > 0)
    all.push_back({"compression.kind",
                   "the median of the servers drops a change that few of them made; wait for all "
                   R"(workers with aggregation.quorum, or use "int8")"});
}

/// Whether top-k, up or down, keeps too little of a change over local steps.
bool starves_local_steps(const config::cluster& cluster, size_t parameters) {
  const auto& keys = cluster.compression;
  const size_t fewest =
      std::min(keys.is_sparse() ? keys.k.of(parameters) : parameters,
               keys.has_sparse_download() ? keys.download_k.of(parameters) : parameters);
  return cluster.worker.local_steps > 1 && !cluster.is_gossip() && 5 * fewest < parameters;
}

void add_size_cautions(std::vector<caution>& all, const config::cluster& cluster,
                       size_t parameters) {
  const auto& keys = cluster.compression;
  const size_t k = keys.k.of(parameters);
  const bool is_exact = keys.download == none;
  if (keys.kind == sketch && std::cmp_less(keys.columns, k))
    all.push_back(
        {"compression.columns",
         fmt::format("cannot tell k = {} values apart; raise it to {} or more", k, 2 * k)});
  if (keys.kind == true_topk && is_exact && cluster.is_sampled())
    all.push_back(
        {"compression.kind",
         R"(saves no bytes, since sampled workers hold no model to change; use "sketch")"});
  if (keys.kind == local_topk && is_exact && !cluster.is_sampled() && cluster.optimizer.has_state())
    all.push_back(
        {"compression.download",
         "the server's optimizer soon moves most weights in each step, and models then go "
         R"(down whole; add download = "topk", or use worker.momentum in its place)"});
  if (keys.kind != sparseloco && starves_local_steps(cluster, parameters))
    all.push_back({"compression.k",
                   "most of a change then waits for many rounds of local steps, which costs "
                   R"(accuracy; raise it to 0.25, or use "int8")"});
}

/// Whether the outer learning rate looks like one that was meant for the workers' own steps.
bool has_tiny_outer_step(const config::cluster& cluster) {
  const auto& outer = cluster.optimizer;
  return cluster.worker.local_steps > 1 && outer.kind == config::optimizer_kind::sgd &&
         outer.lr < 0.2 * (1 - outer.momentum);
}

constexpr auto meaning_of_outer_rate =
    "with local steps this is the share of the workers' change that is kept, 1 in FedAvg; the rate "
    "of their own steps is worker.optimizer.lr";

void refuse_unsound_outer_steps(config::document& file, const config::cluster& cluster) {
  if (cluster.worker.local_steps > 1 && cluster.optimizer.momentum != 0 &&
      cluster.protocol.compensates_momentum && cluster.trainers_max() > 1)
    file.refuse("optimizer.momentum",
                "on the stale changes of async local steps, an outer momentum overshoots and "
                R"(diverges; remove it, or use protocol.kind = "sync")");
  if (has_tiny_outer_step(cluster) && !cluster.worker.optimizer.is_given &&
      !cluster.model.is_external())
    file.refuse("optimizer.lr", meaning_of_outer_rate);
}

std::string_view reason_for_state(const config::cluster& cluster) {
  if (cluster.compression.keeps_residual)
    return "compression.error_feedback";
  if (cluster.compression.download != none)
    return "compression.download";
  return cluster.worker.momentum != 0 ? "worker.momentum" : "worker.optimizer";
}

} // namespace

void refuse_unsound(config::document& file, const config::cluster& cluster,
                    const robust_aggregation& aggregation) {
  const auto& keys = cluster.compression;
  if (keys.selects_at_workers() && aggregation.rule().is_coordinate_wise())
    file.refuse("compression.kind",
                fmt::format("{} zeroes every coordinate that few workers chose, which is nearly "
                            R"(all; use "true_topk" or "int8", or a rule such as "multi_krum")",
                            aggregation.rule().name()));
  if (keys.kind == sparseloco && cluster.is_gossip())
    file.refuse("compression.kind", R"(needs a server; use "local_topk")");
  if (keys.kind == sparseloco && cluster.worker.local_steps == 1)
    file.refuse("compression.kind",
                R"(is for the changes of local steps; add local_steps = "auto" under [worker], or )"
                R"(use "local_topk")");
  if (keys.kind == sketch && cluster.worker.momentum != 0)
    file.refuse("worker.momentum",
                "under a sketch, a worker cannot tell which of its values were recovered; use "
                "optimizer.momentum");
  if (keys.selects_at_server() && cluster.optimizer.kind != config::optimizer_kind::sgd)
    file.refuse("optimizer.kind",
                R"(the server selects from a sum of gradients, which adamw is not; use "sgd", or )"
                R"(compression.kind = "local_topk")");
  if (cluster.worker.local_steps > 1 && cluster.worker.momentum != 0)
    file.refuse("worker.momentum",
                "a change over local steps is sent as it is; use worker.optimizer.momentum for "
                "those steps, or optimizer.momentum across rounds");
  refuse_unsound_outer_steps(file, cluster);
  if (aggregation.rule().pivot() && cluster.is_gossip())
    file.refuse("aggregation.rule",
                "trusts one sender, and no peer is special; choose a rule without a pivot");
  if (const auto pivot = aggregation.rule().pivot(); pivot && cluster.is_sampled())
    file.refuse("aggregation.sample",
                fmt::format("{} needs worker-{} in every round; remove this key, or choose a rule "
                            "without a pivot",
                            aggregation.rule().name(), *pivot));
}

void check_compression_fits(const config::document& file, const config::cluster& cluster,
                            size_t parameters) {
  const auto& keys = cluster.compression;
  for (const auto& [key, k] :
       {std::pair{"compression.k", keys.k}, {"compression.download_k", keys.download_k}}) {
    if (k.of(parameters) > parameters)
      throw file.error_at(key, fmt::format("the model has only {} parameters; lower it, or give a "
                                           "fraction below 1",
                                           parameters));
    if (file.has(key) && k.amount == 1 && parameters > 100)
      throw file.error_at(key,
                          "could mean one value, 1% or all; for 1% give 0.01, and for all "
                          "remove the compression");
  }
  if (keys.kind == sketch && keys.rows % 2 == 0)
    throw file.error_at("compression.rows",
                        "the median of an even number of rows is biased, which ruins training; use "
                        "an odd number");
  if (starves_local_steps(cluster, parameters) && cluster.optimizer.momentum != 0)
    throw file.error_at("compression.k",
                        "most of a change then waits for many rounds of local steps, and an outer "
                        R"(momentum makes that diverge; raise it to 0.25, use "int8", or remove )"
                        "optimizer.momentum");
  if ((keys.is_sparse() || keys.has_sparse_download()) && parameters > UINT32_MAX)
    throw file.error_at(keys.is_sparse() ? "compression.kind" : "compression.download",
                        fmt::format(R"(takes at most {} parameters; use "int8")", UINT32_MAX));
}

std::vector<caution> cautions_about(const config::cluster& cluster,
                                    const robust_aggregation& aggregation, size_t parameters) {
  const auto& keys = cluster.compression;
  std::vector<caution> all;
  if (cluster.is_gossip())
    return all;
  add_codec_cautions(all, cluster, aggregation, parameters);
  add_size_cautions(all, cluster, parameters);
  if (has_tiny_outer_step(cluster))
    all.push_back({"optimizer.lr", meaning_of_outer_rate});
  const int64_t rounds_away = cluster.workers() / cluster.protocol.sample.value_or(INT64_MAX);
  if (rounds_away >= 5 && (cluster.workers_keep_state() || keys.download != none))
    all.push_back(
        {"aggregation.sample",
         fmt::format("each worker keeps a model's worth of state for {}, which is about {} "
                     "rounds old when it is next used; do without, if memory is short",
                     reason_for_state(cluster), rounds_away)});
  return all;
}

} // namespace starling
