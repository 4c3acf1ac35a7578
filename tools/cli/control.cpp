#include <thread>

#include <starling/config/text.hpp>
#include <starling/runtime/system/log.hpp>
#include <starling/tools/cli/admin_client.hpp>

namespace starling::cli {
namespace {

using nlohmann::json;

json request_for(const control_options& wanted) {
  if (wanted.lr && (!std::isfinite(*wanted.lr) || *wanted.lr < 0))
    throw config::error("--lr: expected a finite number, at least 0");
  if (wanted.lr == 0.0)
    logger().warn("--lr 0: the run will use up its steps, and learn nothing");
  if (wanted.lr)
    return {{"lr", *wanted.lr}};
  if (wanted.gossip)
    return {{"gossip", *wanted.gossip == "on"}};
  return {{wanted.stop ? "stop" : "checkpoint", true}};
}

/// The step of a checkpoint that each live server or peer of the process has written in between.
std::optional<json> saved_between(const json& before, const json& after) {
  json step;
  for (const auto& [name, row] : after["actors"].items()) {
    if (!row.contains("checkpoints") || row["state"] == "silent" || row.value("steps", json()) == 0)
      continue;
    if (row["checkpoints"] == before["actors"].value(name, row).value("checkpoints", json()))
      return std::nullopt;
    step = std::max(step, row.value("checkpoint_step", json()));
  }
  return step.is_number() ? std::optional(step) : std::nullopt;
}

/// Returns whether it has been written.
bool await_checkpoint(const admin_client& run, const reply& ordered,
                      std::chrono::steady_clock::time_point deadline) {
  auto now = ordered;
  do {
    now = run.ask({ordered}, json::object()).front();
    if (const auto step =
            now.has_come() ? saved_between(ordered.status, now.status) : std::nullopt) {
      fmt::print("node {} has saved step {}\n", ordered.node->name, step->dump());
      return true;
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(100));
  } while (now.has_come() && std::chrono::steady_clock::now() < deadline);
  if (now.has_come())
    now.failure = "its checkpoint has taken longer than network.join_timeout; see its log";
  logger().error("{}", to_string(now));
  return false;
}

/// Waits until the node has the eviction on its disk, and else sets the reply's failure.
void evict_at(const admin_client& run, reply& at, const std::string& node) {
  const auto deadline = std::chrono::steady_clock::now() + run.cluster().network.join_timeout;
  try {
    while (!run.petition(at, {{"evict", node}}).contains("evicted")) {
      if (std::chrono::steady_clock::now() > deadline)
        throw std::runtime_error("it has not saved the eviction within network.join_timeout");
      std::this_thread::sleep_for(std::chrono::milliseconds(50));
    }
  } catch (const std::runtime_error& failure) {
    at.status = nullptr;
    at.failure = failure.what();
  }
}

/// Servers and peers that trust each other pass an eviction on, so one of them is enough.
int evict(const admin_client& run, std::vector<reply> replies, const std::string& name) {
  const auto& cluster = run.cluster();
  const auto spec = cluster.node_named(name);
  if (!spec)
    throw config::error(
        fmt::format("--evict {}: the run has no such node; use a name from the column `node` of "
                    "`starling status`",
                    config::printable(name)));
  const auto is_other_owner = [&](const config::node& other) {
    return other.owners().count > 0 && !other.is_open && other.name != spec->name;
  };
  if (std::ranges::none_of(cluster.nodes, is_other_owner))
    throw config::error(
        fmt::format("--evict {}: the run cannot go on without it; use --stop", name));
  std::erase_if(replies, [&](const reply& next) { return !is_other_owner(*next.node); });
  for (auto& next : replies)
    if (next.has_come())
      evict_at(run, next, spec->name);
  const bool must_reach_all = cluster.replication.byzantine > 0 ||
                              cluster.protocol.algorithm == config::gossip_kind::learn ||
                              cluster.protocol.algorithm == config::gossip_kind::clipped_gossip;
  const bool is_done = must_reach_all ? std::ranges::all_of(replies, &reply::has_come)
                                      : std::ranges::any_of(replies, &reply::has_come);
  std::erase_if(replies, std::mem_fn(&reply::has_come));
  if (!is_done)
    throw std::runtime_error(to_string(replies.front()));
  for (const auto& next : replies)
    logger().warn("{}; the others will tell it when it is back", to_string(next));
  fmt::print("node {} is evicted{}\n", spec->name,
             spec->is_open && cluster.network.certificates
                 ? ", and the token that it came with admits nobody else"
                 : "");
  return exit_finished;
}

} // namespace

int control_command(const options& given, const control_options& wanted) {
  const auto request = request_for(wanted);
  const admin_client run(given);
  auto replies = run.ask_all();
  if (std::ranges::none_of(replies, &reply::has_come))
    throw run.silence_of(replies);
  if (wanted.evict)
    return evict(run, std::move(replies), *wanted.evict);
  bool is_done = true;
  const auto drop_failures = [&] {
    for (const auto& next : replies)
      if (!next.has_come())
        logger().error("{}", to_string(next));
    is_done &= std::erase_if(replies, [](const reply& next) { return !next.has_come(); }) == 0;
  };
  drop_failures();
  replies = run.ask(std::move(replies), request);
  drop_failures();
  const auto deadline = std::chrono::steady_clock::now() + run.cluster().network.join_timeout;
  for (const auto& next : replies) {
    if (wanted.checkpoint)
      is_done &= await_checkpoint(run, next, deadline);
    else
      fmt::print("node {} {}\n", next.node->name, wanted.stop ? "is stopping" : "has the order");
  }
  return is_done ? exit_finished : exit_failed;
}

} // namespace starling::cli
