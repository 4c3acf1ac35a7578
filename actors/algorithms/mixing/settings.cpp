#include <fmt/format.h>

#include <starling/actors/algorithms/mixing/settings.hpp>
#include <starling/kernels/row_math.hpp>

namespace starling::gossip {
namespace {

using enum config::gossip_kind;

void read_own_keys(const config::section& keys, settings& given) {
  const auto only_for = [&](config::gossip_kind algorithm, std::string_view name) {
    return keys.only_with(given.algorithm == algorithm, fmt::format(R"(algorithm = "{}")", name));
  };
  given.pause = only_for(adpsgd, "adpsgd").find("gossip_pause", config::time_span{});
  given.overlaps = only_for(sgp, "sgp").get("overlap", config::boolean{}, false);
  given.min_weight =
      only_for(sgp, "sgp")
          .get("min_weight", config::real{.max = 1, .excludes_min = true}, given.min_weight);
  given.consensus_step =
      only_for(choco, "choco").find("consensus_step", config::real{.max = 1, .excludes_min = true});
  given.clip_radius =
      only_for(clipped_gossip, "clipped_gossip").get("clip_radius", config::radius{}, {});
  given.is_non_iid = only_for(learn, "learn").get("non_iid", config::boolean{}, false);
  given.max_unacked =
      keys.only_with(given.algorithm != adpsgd, "an algorithm that runs in steps")
          .get("max_unacked", config::whole{.min = 2, .max = unacked_max}, given.max_unacked);
}

void refuse_unsound_graph(const config::section& keys, const settings& given) {
  const auto* key = keys.has("edges") ? "edges" : "topology";
  if (given.algorithm == choco && !given.graph.is_symmetric())
    keys.refuse(key, R"(choco needs a static graph with equal weights both ways; use "torus", )"
                     R"("ring", "complete", or two-way edges with mixing = "metropolis")");
  if ((given.algorithm == dpsgd || given.algorithm == clipped_gossip) && !given.graph.is_balanced())
    keys.refuse(key,
                "some peers would receive more than they give, which skews the model; use "
                R"(algorithm = "sgp", or two-way edges with mixing = "metropolis")");
  if (given.distrusts() && given.graph.size() > kernels::rows_max)
    keys.refuse("algorithm", fmt::format("takes at most {} peers; use fewer", kernels::rows_max));
}

void refuse_other_tables(config::document& file, const config::cluster& cluster) {
  const auto compression = file.table("compression");
  const auto& keys = cluster.compression;
  const bool is_compressed = keys.kind != config::codec_kind::none;
  if (cluster.protocol.algorithm != choco && is_compressed)
    compression.refuse("kind",
                       "peers exchange weights, which do not survive compression; use "
                       R"(gossip.algorithm = "choco", which compresses their changes)");
  if (cluster.protocol.algorithm == choco && (!is_compressed || keys.selects_at_server()))
    compression.refuse("kind", R"(choco needs a codec for each peer; use "local_topk", "sign", )"
                               R"("int4", "int8", "bf16" or "fp16")");
  const auto is_given = [&](const char* key) { return compression.has(key); };
  for (const auto* key : {"error_feedback", "max_error_age"})
    if (is_given(key) && (!keys.keeps_residual || keys.max_error_age))
      compression.refuse(key, "has no effect under gossip; remove it");
  if (keys.download != config::codec_kind::none)
    compression.refuse("download", "has no effect, since there is no server; remove it");
  if (cluster.worker.local_steps > 1 && !cluster.model.is_external())
    file.refuse("worker.local_steps",
                "a peer's steps are all local; remove it, and under adpsgd "
                "raise gossip.gossip_pause to mix less often");
}

} // namespace

std::shared_ptr<const settings> settings::read(config::document& file,
                                               const config::cluster& cluster, int byzantine) {
  const auto keys =
      file.table("gossip").only_with(cluster.is_gossip(), R"(protocol.kind = "gossip")");
  const int peers = std::max(1, cluster.peers());
  settings given{.algorithm = cluster.protocol.algorithm};
  const auto* usual =
      given.algorithm == choco || given.algorithm == clipped_gossip ? "torus" : "exponential";
  given.graph = topology::read(
      keys.only_with(given.algorithm != learn, "the algorithms in which not all talk to all")
          .only_with(!cluster.is_open(), "a fixed list of peers"),
      peers, given.algorithm == learn ? "complete" : usual);
  given.diameter = given.graph.diameter_bound();
  given.absent_max = peers - static_cast<int>(cluster.protocol.min_workers.value_or(peers));
  if (cluster.is_open())
    given.open = {.listed = cluster.listed_trainers(),
                  .needed = cluster.protocol.min_workers,
                  .counts_data = cluster.run.epochs.has_value()};
  given.is_enabled = keys.get("enabled", config::boolean{}, true);
  given.timeout =
      keys.find("gossip_timeout", config::time_span{}).value_or(cluster.network.timeout);
  given.resend_interval =
      keys.find("resend_interval", config::time_span{.min = std::chrono::milliseconds(1)});
  given.liars = given.algorithm == clipped_gossip ? 1 : byzantine;
  read_own_keys(keys, given);
  if (!cluster.is_gossip())
    return nullptr;
  refuse_unsound_graph(keys, given);
  refuse_other_tables(file, cluster);
  return std::make_shared<settings>(std::move(given));
}

} // namespace starling::gossip
