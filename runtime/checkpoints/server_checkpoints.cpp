#include <utility>

#include <starling/runtime/checkpoints/server_checkpoints.hpp>

namespace starling {

std::filesystem::path checkpoint_folder(const config::cluster& cluster, int server) {
  const auto& home = *std::ranges::find_if(
      cluster.nodes, [&](const auto& spec) { return spec.servers.contains(server); });
  const auto folder = cluster.run.out / "nodes" / home.name / "checkpoints";
  return server == home.servers.first ? folder : folder / to_string(member::server(server));
}

server_checkpoints::server_checkpoints(const plan& run, const std::vector<config::node>& hosted) {
  for (const auto& spec : hosted)
    for (int rank = spec.servers.first; rank < spec.servers.end(); ++rank)
      servers_.try_emplace(rank, checkpoint_folder(run.cluster, rank), run);
}

std::optional<saved_state> server_checkpoints::resume() {
  std::optional<saved_state> furthest;
  for (auto& [rank, server] : servers_) {
    server.resumed = server.store.load();
    if (server.resumed && (!furthest || server.resumed->number("step") > furthest->number("step")))
      furthest = server.resumed;
  }
  return furthest;
}

std::optional<saved_state> server_checkpoints::take(int server) {
  auto& [store, resumed] = servers_.at(server);
  return resumed ? std::exchange(resumed, std::nullopt) : store.load();
}

} // namespace starling
