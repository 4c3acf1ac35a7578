#pragma once

#include <compare>
#include <cstdint>
#include <string>

namespace starling {

enum class role : uint8_t { server, worker };

/// An actor of the cluster. The file fixes every rank.
struct member {
  role kind = role::server;
  int32_t rank = 0;

  static constexpr member server(int rank) { return {.kind = role::server, .rank = rank}; }
  static constexpr member worker(int rank) { return {.kind = role::worker, .rank = rank}; }

  auto operator<=>(const member&) const = default;
};

/// Such as "worker-3".
inline std::string to_string(member who) {
  return (who.kind == role::server ? "server-" : "worker-") + std::to_string(who.rank);
}

} // namespace starling
