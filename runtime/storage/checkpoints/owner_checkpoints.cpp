#include <utility>

#include <starling/runtime/storage/checkpoints/checkpoint_file.hpp>
#include <starling/runtime/storage/checkpoints/owner_checkpoints.hpp>
#include <starling/runtime/system/log.hpp>

namespace starling {

std::filesystem::path checkpoint_folder(const config::cluster& cluster, int server) {
  const auto& home = *std::ranges::find_if(
      cluster.nodes, [&](const auto& spec) { return spec.owners().contains(server); });
  const auto folder = cluster.run.out / "nodes" / home.name / "checkpoints";
  const auto who = cluster.is_gossip() ? member::peer(server) : member::server(server);
  return server == home.owners().first ? folder : folder / to_string(who);
}

std::optional<model_description> checkpointed_model(const config::cluster& cluster) {
  for (int rank = 0; rank < cluster.owners(); ++rank) {
    for (const auto& file : checkpoints_in(checkpoint_folder(cluster, rank))) {
      try {
        if (auto text = model_description::text_among(read_checkpoint(file).facts))
          return model_description(std::move(*text));
      } catch (const damaged_checkpoint& damage) {
        logger().debug("{}: {}", file.string(), damage.what()); // Resuming will warn of it.
      }
    }
  }
  return std::nullopt;
}

owner_checkpoints::owner_checkpoints(const plan& run, const std::vector<config::node>& hosted,
                                     std::shared_ptr<node_store> node)
    : plan_(run), node_(std::move(node)) {
  for (const auto& spec : hosted)
    for (int rank = spec.owners().first; rank < spec.owners().end(); ++rank)
      servers_.try_emplace(rank, checkpoint_folder(run.cluster, rank), run, node_);
}

std::optional<saved_state> owner_checkpoints::resume() {
  std::optional<saved_state> furthest;
  const auto consider = [&](const std::optional<saved_state>& state) {
    if (state && (!furthest || state->number("step") > furthest->number("step")))
      furthest = state;
  };
  for (auto& [rank, server] : servers_)
    consider(server.resumed = server.store.load(plan_.training.steps));
  if (plan_.cluster.replication.kind != config::replication_kind::failover)
    return furthest;
  for (int rank = 0; rank < plan_.cluster.servers(); ++rank) {
    try {
      if (!servers_.contains(rank))
        consider(
            checkpoint_store(checkpoint_folder(plan_.cluster, rank), lasting_facts(plan_), node_)
                .load(plan_.training.steps));
    } catch (const config::error& obstacle) {
      logger().warn("{}", obstacle.what()); // Its owner may be running, and have just replaced it.
    }
  }
  for (auto& [rank, server] : servers_)
    server.resumed = furthest;
  return furthest;
}

std::optional<saved_state> owner_checkpoints::newer_than(int64_t step) const {
  std::optional<saved_state> newest;
  for (int rank = 0; rank < plan_.cluster.servers(); ++rank) {
    try {
      checkpoint_store store(checkpoint_folder(plan_.cluster, rank), lasting_facts(plan_), node_);
      if (auto found = store.find_between(step + 1, plan_.training.steps)) {
        step = found->number("step");
        newest = std::move(found);
      }
    } catch (const std::runtime_error& obstacle) {
      logger().debug("{}", obstacle.what()); // Its owner may have just replaced it.
    }
  }
  return newest;
}

std::optional<saved_state> owner_checkpoints::take(int server) {
  auto& [store, resumed, has_started] = servers_.at(server);
  return std::exchange(has_started, true) ? store.load(plan_.training.steps)
                                          : std::exchange(resumed, std::nullopt);
}

} // namespace starling
