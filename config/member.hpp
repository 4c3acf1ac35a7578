#pragma once

#include <array>
#include <compare>
#include <cstdint>
#include <string>
#include <vector>

#include <starling/config/nodes.hpp>

namespace starling {

enum class role : uint8_t { server, worker, peer };

/// An actor of the cluster. The file fixes every rank.
struct member {
  role kind = role::server;
  int32_t rank = 0;

  static constexpr member server(int rank) { return {.kind = role::server, .rank = rank}; }
  static constexpr member worker(int rank) { return {.kind = role::worker, .rank = rank}; }
  static constexpr member peer(int rank) { return {.kind = role::peer, .rank = rank}; }

  auto operator<=>(const member&) const = default;
};

/// The server that leads in an epoch.
constexpr member primary_of(int64_t epoch, int servers) {
  return member::server(static_cast<int>(epoch % servers));
}

/// Such as "worker-3".
inline std::string to_string(member who) {
  constexpr std::array names{"server-", "worker-", "peer-"};
  const auto index = static_cast<size_t>(who.kind);
  return (index < names.size() ? names[index] : "stranger-") + std::to_string(who.rank);
}

inline std::vector<member> members_of(const config::node& spec) {
  std::vector<member> members;
  for (int rank = spec.servers.first; rank < spec.servers.end(); ++rank)
    members.push_back(member::server(rank));
  for (int rank = spec.workers.first; rank < spec.workers.end(); ++rank)
    members.push_back(member::worker(rank));
  for (int rank = spec.peers.first; rank < spec.peers.end(); ++rank)
    members.push_back(member::peer(rank));
  return members;
}

} // namespace starling
