#include <algorithm>
#include <set>

#include <starling/actors/algorithms/codecs/fragment_codec.hpp>
#include <starling/actors/algorithms/training_settings.hpp>

namespace starling {
namespace {

constexpr auto star_remedy = R"(, or use "star")";

/// What needs whole gradients in one place, and what to do about it.
std::optional<std::string> obstacle_to_fragments(const config::cluster& cluster,
                                                 const training_settings& training) {
  if (cluster.protocol.kind != config::protocol_kind::sync)
    return R"(needs protocol.kind = "sync"; choose that)";
  if (training.aggregation.is_on() || cluster.replication.byzantine > 0)
    return "trusts every member, and robust rules need whole gradients; remove them";
  if (cluster.is_sampled())
    return "needs every worker in every round; remove aggregation.sample";
  if (!fragment_codec::exists_for(cluster.compression.kind) ||
      !fragment_codec::exists_for(cluster.compression.download))
    return R"(works with the codecs "bf16", "fp16" and "int8"; choose one of those)";
  return std::nullopt;
}

std::optional<std::string> obstacle_at_server(const config::cluster& cluster) {
  if (cluster.compression.download != config::codec_kind::none)
    return "has no compression.download where the server takes the step; remove that key";
  if (cluster.server_keeps_momentum())
    return "leaves the server no gradient to keep as a worker's momentum; remove worker.momentum";
  return std::nullopt;
}

/// Whether several nodes with workers have one. A worker's that repeats another's is a slip.
bool have_own_addresses(const config::cluster& cluster) {
  std::set<std::string> addresses;
  int owners = 0;
  for (const auto& spec : cluster.nodes) {
    if (spec.reach_at && !addresses.insert(to_string(*spec.reach_at)).second)
      return false;
    owners += spec.reach_at && spec.workers.count > 0 ? 1 : 0;
  }
  return owners > 1;
}

/// A quorum's gradients can leave only once it is known whose they are, which costs a round trip.
bool waits_for_all(const config::cluster& cluster, const training_settings& training) {
  const auto rule = training.make_rule();
  const int workers = cluster.trainers_max();
  return rule->gradients_per_update(workers) == workers && !rule->deadline();
}

} // namespace

exchange_settings exchange_settings::read(config::document& file, const config::cluster& cluster,
                                          const training_settings& others) {
  const auto keys = file.table("exchange").only_with(!cluster.is_gossip(), "a server");
  const auto kind = keys.get("kind", config::one_of{{"auto", "star", "partitioned"}}, "auto");
  if (keys.has_refusal())
    return {};
  auto obstacle = obstacle_to_fragments(cluster, others);
  if (!obstacle && cluster.is_open())
    obstacle = "needs a fixed list of workers; remove `open`";
  if (!obstacle && !cluster.model.is_external())
    obstacle = obstacle_at_server(cluster);
  if (kind == "partitioned" && obstacle)
    keys.refuse("kind", *obstacle + star_remedy);
  const bool suits = !obstacle && have_own_addresses(cluster) && waits_for_all(cluster, others);
  return {.is_partitioned = kind == "partitioned" || (kind == "auto" && suits),
          .is_demanded = kind != "auto"};
}

void exchange_settings::settle(const config::document& file, const config::cluster& cluster,
                               const training_settings& others, size_t parameters) {
  const bool is_at_server = others.site == update_site::server;
  const auto obstacle = is_at_server ? obstacle_at_server(cluster) : std::nullopt;
  if (is_partitioned && is_demanded && obstacle)
    throw file.error_at("exchange.kind", *obstacle + star_remedy);
  // A star gains from fragments too, if they can leave while the backward pass goes on.
  const bool overlaps = !is_demanded && !is_at_server && parameters >= 2 * bucket_values_min &&
                        !obstacle_to_fragments(cluster, others) && waits_for_all(cluster, others);
  has_fragments = is_partitioned ? !obstacle : overlaps;
}

} // namespace starling
