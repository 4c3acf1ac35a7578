#include <algorithm>
#include <set>

#include <fmt/format.h>

#include <starling/actors/algorithms/codecs/fragment_codec.hpp>
#include <starling/actors/algorithms/training_settings.hpp>

namespace starling {
namespace {

constexpr auto star_remedy = R"(, or use "star")";
/// The distances between all pairs must fit in a message.
constexpr int robust_workers_max = 256;

/// What needs whole gradients in one place, and what to do about it.
std::optional<std::string> obstacle_to_fragments(const config::cluster& cluster,
                                                 const training_settings& training) {
  if (cluster.protocol.kind != config::protocol_kind::sync)
    return R"(needs protocol.kind = "sync"; choose that)";
  if (cluster.replication.byzantine > 0)
    return "trusts the servers; remove replication.byzantine";
  if (const auto& rule = training.aggregation.rule(); !rule.works_on_slices())
    return "cannot share out the rule " + rule.name() + "; choose another";
  if (training.aggregation.is_on() && cluster.trainers_max() > robust_workers_max)
    return fmt::format("shares out a robust rule for at most {} workers; have fewer",
                       robust_workers_max);
  if (cluster.is_sampled())
    return "needs every worker in every round; remove aggregation.sample";
  if (!fragment_codec::exists_for(cluster.compression.kind) ||
      !fragment_codec::exists_for(cluster.compression.download))
    return R"(works with the codecs "bf16", "fp16", "int8" and "int4"; choose one of those)";
  return std::nullopt;
}

std::optional<std::string> obstacle_at_server(const config::cluster& cluster) {
  if (cluster.compression.download != config::codec_kind::none)
    return "has no compression.download where the server takes the step; remove that key";
  if (cluster.server_keeps_momentum())
    return "leaves the server no gradient to keep as a worker's momentum; set worker.momentum = 0";
  return std::nullopt;
}

/// A node that has another's address, which is a slip.
const config::node* repeater_in(const config::cluster& cluster) {
  std::set<std::string> addresses;
  for (const auto& spec : cluster.nodes)
    if (spec.reach_at && !addresses.insert(to_string(*spec.reach_at)).second)
      return &spec;
  return nullptr;
}

bool may_have_owners(const config::cluster& cluster) {
  const auto is_owner = [](const config::node& spec) {
    return spec.reach_at && spec.workers.count > 0;
  };
  return cluster.is_open() ? cluster.model.is_external()
                           : std::ranges::count_if(cluster.nodes, is_owner) > 1;
}

/// A quorum's gradients can leave only once it is known whose they are, which costs a round trip.
bool trusts_and_awaits_all(const config::cluster& cluster, const training_settings& training) {
  const auto rule = training.make_rule();
  const int workers = cluster.trainers_max();
  return rule->gradients_per_update(workers) == workers && !rule->deadline() &&
         !training.aggregation.is_on();
}

} // namespace

exchange_settings exchange_settings::read(config::document& file, const config::cluster& cluster,
                                          const training_settings& others) {
  const auto keys = file.table("exchange").only_with(!cluster.is_gossip(), "a server");
  const auto kind = keys.get("kind", config::one_of{{"auto", "star", "partitioned"}}, "auto");
  if (keys.has_refusal())
    return {};
  auto obstacle = obstacle_to_fragments(cluster, others);
  const auto is_listed_worker = [](const config::node& spec) {
    return spec.owners().count == 0 && !spec.is_open;
  };
  if (!obstacle && cluster.is_open() && std::ranges::any_of(cluster.nodes, is_listed_worker))
    obstacle =
        "cannot tell a listed worker which machines have been admitted; let that worker join with "
        "a token too";
  if (!obstacle && !cluster.model.is_external())
    obstacle = obstacle_at_server(cluster);
  if (const auto* repeater = repeater_in(cluster); !obstacle && repeater != nullptr)
    obstacle = fmt::format("needs an address for each node, and {} has another's; give it its own",
                           repeater->name);
  if (kind == "partitioned" && obstacle)
    keys.refuse("kind", *obstacle + star_remedy);
  if (kind != "auto")
    return {.is_partitioned = kind == "partitioned", .is_demanded = true};
  if (!may_have_owners(cluster))
    return {};
  if (obstacle)
    return {.why_star = "a partitioned one " + *obstacle};
  if (!trusts_and_awaits_all(cluster, others))
    return {.why_star = R"(a step does not trust and await all workers; set kind = "partitioned")"};
  return {.is_partitioned = true};
}

void exchange_settings::settle(const config::document& file, const config::cluster& cluster,
                               const training_settings& others, size_t parameters) {
  const bool is_at_server = others.site == update_site::server;
  const auto obstacle = is_at_server ? obstacle_at_server(cluster) : std::nullopt;
  if (is_partitioned && is_demanded && obstacle)
    throw file.error_at("exchange.kind", *obstacle + star_remedy);
  // A star gains from fragments too, if they can leave while the backward pass goes on.
  const bool overlaps = !is_demanded && !is_at_server && parameters >= 2 * bucket_values_min &&
                        !obstacle_to_fragments(cluster, others) &&
                        trusts_and_awaits_all(cluster, others);
  // Nobody knows yet whether the workers of an open run will have addresses.
  has_fragments = is_partitioned && (is_demanded || !cluster.is_open()) ? !obstacle : overlaps;
}

} // namespace starling
