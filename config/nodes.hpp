#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include <starling/config/address.hpp>

namespace starling::config {

constexpr int servers_max = 64;
constexpr int workers_max = 65'536;
constexpr int peers_max = 4096;

/// Under TLS, these stand for the authority and for whoever watches and steers, so no node has
/// them.
constexpr auto authority_name = "ca";
constexpr auto operator_name = "operator";

struct device_request {
  enum class kind : uint8_t { automatic, cpu, cuda };

  kind wanted = kind::automatic;
  int gpu = 0;
  bool is_numbered = false; ///< As in "cuda:0".
};

/// The ranks first..first+count-1.
struct rank_range {
  int first = 0;
  int count = 0;

  int end() const { return first + count; }
  bool contains(int rank) const { return rank >= first && rank < end(); }
};

/// How a node behaves in a simulation.
struct simulated_machine {
  duration step_time = std::chrono::milliseconds(10);
  double jitter = 0.1;
  duration latency = std::chrono::milliseconds(1);
  double bytes_per_second = 1e9 / 8;
};

/// Reads [simulation], or a node's own table of that name, over `defaults`.
simulated_machine read_machine(const section& keys, const simulated_machine& defaults);

/// One process of the cluster. A table with `count` gives several.
struct node {
  std::string name;
  std::string group; ///< The name in its table, if that has a `count`.
  std::string table; ///< Its path in the document, such as "node.1".
  rank_range servers;
  rank_range workers;
  rank_range peers;
  std::optional<address> reach_at;
  std::optional<address> listen_at;
  device_request device;
  simulated_machine machine;

  /// Its servers or peers: those who own a model, and so save and evaluate one. A node with any
  /// listens.
  rank_range owners() const { return peers.count > 0 ? peers : servers; }
  /// Its workers or peers: those who compute gradients.
  rank_range trainers() const { return peers.count > 0 ? peers : workers; }
  /// The group whose certificate may stand in for its own, if any. Only workers are alike.
  std::string shared_identity() const { return owners().count == 0 ? group : ""; }
};

std::vector<node> read_nodes(document& file, const simulated_machine& machine);

/// A line that differs if the nodes' names or actors do.
std::string outline_of(const std::vector<node>& nodes);

} // namespace starling::config
