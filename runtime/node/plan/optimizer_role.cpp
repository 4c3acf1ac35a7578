#include <starling/runtime/node/plan/optimizer_role.hpp>

namespace starling {
namespace {

/// What to change so that every worker can apply every aggregate, if it cannot.
std::optional<std::string> obstacle_to_replicas(const config::cluster& cluster) {
  if (cluster.protocol.kind != config::protocol_kind::sync)
    return R"(use protocol.kind = "sync")";
  if (cluster.is_sampled())
    return "remove aggregation.sample";
  if (cluster.replication.byzantine > 0)
    return R"(use replication.kind = "failover")";
  return std::nullopt;
}

void carry_to_server(const config::document& file, config::cluster& cluster,
                     const robust_aggregation& aggregation, const own_optimizer& own,
                     const std::string& remedies) {
  if (!own.kind)
    throw file.error_at(
        "worker.local_steps",
        own.name +
            " cannot be carried to the server, which has plain SGD and AdamW; use one of those" +
            remedies);
  if (aggregation.is_on())
    throw file.error_at("aggregation",
                        std::string("workers that may lie cannot set the server's learning rate; "
                                    "give [optimizer] here in place of your optimizer") +
                            remedies);
  if (cluster.compression.selects_at_server() && own.momenta.size() > 1)
    throw file.error_at(
        "compression.kind",
        R"(keeps one momentum for all of the model; give your optimizer's groups the same, or use "local_topk")");
  cluster.optimizer.kind = *own.kind;
  cluster.optimizer.momentum = own.momenta.empty() ? 0 : std::ranges::max(own.momenta);
}

} // namespace

optimizer_role settle_optimizer(const config::document& file, config::cluster& cluster,
                                const robust_aggregation& aggregation,
                                const model_description& model) {
  const auto& own = model.optimizer();
  const bool has_local_steps = cluster.worker.local_steps > 1;
  if (!own && has_local_steps && cluster.is_gossip())
    throw file.error_at("worker.local_steps",
                        "under gossip, only an optimizer of your own can take them; pass one to "
                        "join, or remove this key");
  if (cluster.protocol.global_batch && !model.attached())
    throw file.error_at("protocol.global_batch",
                        "needs a loop that takes its own steps; use starling.attach");
  if (!own)
    return optimizer_role::none;
  if (const auto& inner = cluster.worker.optimizer; inner.is_given || inner.clip)
    throw file.error_at(
        "worker.optimizer",
        "has no effect, since your own optimizer takes the local steps; remove one of the two");
  if (cluster.optimizer.is_given && !has_local_steps)
    throw file.error_at("optimizer",
                        "has no effect, since your own optimizer is used; remove all but `clip` "
                        "from this table, or give join no optimizer");
  if (cluster.is_gossip())
    cluster.optimizer.lr = cluster.optimizer.is_given ? cluster.optimizer.lr : 1;
  if (has_local_steps || cluster.is_gossip())
    return optimizer_role::takes_steps;
  const auto obstacle = obstacle_to_replicas(cluster);
  if (model.attached() && !obstacle) {
    // A running mean at the workers, on top of the optimizer's own momentum, would overshoot.
    if (auto& keys = cluster.worker;
        model.attached()->has_momentum && keys.momentum == keys.dampening)
      keys.momentum = keys.dampening = 0;
    return optimizer_role::steps_replica;
  }
  auto remedies = obstacle ? ", " + *obstacle : "";
  if (!model.attached())
    remedies += obstacle ? " with starling.attach" : ", use starling.attach";
  carry_to_server(file, cluster, aggregation, *own,
                  remedies + ", or let it take steps of its own with worker.local_steps above 1");
  return optimizer_role::carried;
}

} // namespace starling
