#include <fmt/format.h>

#include <starling/runtime/node/launch/ports.hpp>
#include <starling/runtime/node/plan/plan.hpp>
#include <starling/runtime/transport/sockets/sockets.hpp>

namespace starling {
namespace {

std::optional<config::error> objection_to_port(const plan& run, const auto& where,
                                               const std::string& key, const char* if_exposed) {
  const auto& network = run.cluster.network;
  try {
    if (where)
      settled(*where, run.file, key);
    if (!where || network.insecure || network.certificates || wire::is_loopback(*where))
      return std::nullopt;
  } catch (const config::error& unsettled) {
    return unsettled;
  } catch (const std::runtime_error& failure) {
    return run.file.error_at(key, fmt::format("{}; correct the name", failure.what()));
  }
  return run.file.error_at(key, if_exposed);
}

} // namespace

std::optional<config::error> objection_to_listening(const plan& run, const config::node& spec) {
  return objection_to_port(run, spec.listen_at ? spec.listen_at : spec.reach_at,
                           spec.table + (spec.listen_at ? ".listen" : ".address"),
                           "other machines can reach this port, and whoever does can read and "
                           "poison the model; add [network.tls] and run `starling certs` or, on a "
                           "network that you trust, add `insecure = true` under [network]");
}

std::optional<config::error> objection_to_metrics(const plan& run) {
  return objection_to_port(run, run.cluster.metrics_at, "metrics.listen",
                           "other machines can reach this port; use localhost, or add "
                           "[network.tls] or `insecure = true` under [network]");
}

} // namespace starling
