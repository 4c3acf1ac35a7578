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

/// Of all the machines that ever join an open run. It keeps their ranks from overflowing.
constexpr int ranks_max = 1'000'000'000;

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
  /// In an open group: after about so long the machine is gone, and a new one joins.
  std::optional<duration> lifetime;
};

/// Reads [simulation], or a node's own table of that name, over `defaults`.
simulated_machine read_machine(const section& keys, const simulated_machine& defaults);

/// One process of the cluster. A table with `count` gives several.
struct node {
  std::string name;
  std::string group; ///< The name in its table, if that has a `count` or is open.
  std::string table; ///< Its path in the document, such as "node.1".
  rank_range servers;
  rank_range workers;
  rank_range peers;
  std::optional<address> reach_at;
  std::optional<address> listen_at;
  device_request device;
  simulated_machine machine;
  bool is_open = false; ///< It is one of an open group.

  /// Its servers or peers: those who own a model, and so save and evaluate one. A node with any
  /// listens.
  rank_range owners() const { return peers.count > 0 ? peers : servers; }
  /// Its workers or peers: those who compute gradients.
  rank_range trainers() const { return peers.count > 0 ? peers : workers; }
  /// The group whose certificate may stand in for its own, if any. Only workers are alike.
  std::string shared_identity() const { return owners().count == 0 && !is_open ? group : ""; }
};

/// A table with `open = true`: nodes that the file does not list, and that come and go. Each has a
/// number that is never used again, which gives its name and its rank.
struct open_group {
  node first; ///< Number 0.
  std::optional<int> count;

  /// How many of them `starling run` and the simulator start. The cluster's `nodes` have these.
  int founders() const { return count.value_or(1); }
};

/// The nodes of a run, with the ranks that the file gives them.
struct node_tables {
  std::vector<node> nodes; ///< The founders of open groups come last.
  std::vector<open_group> open_groups;

  int servers() const { return nodes.empty() ? 0 : nodes.back().servers.end(); }

  // These three count the founders of open groups.
  int workers() const { return nodes.empty() ? 0 : nodes.back().workers.end(); }

  int peers() const { return nodes.empty() ? 0 : nodes.back().peers.end(); }

  int trainers() const { return workers() + peers(); }

  int owners() const { return servers() + peers(); }

  bool is_open() const { return !open_groups.empty(); }

  /// How many workers or peers are in no open group. They have the lowest ranks.
  int listed_trainers() const {
    return is_open() ? open_groups.front().first.trainers().first : trainers();
  }

  /// How many can be there at once.
  int trainers_max() const;

  /// Null if there is none. Names are compared in any letter case.
  const open_group* open_group_named(std::string_view name) const;

  /// Nothing if the run has used up its ranks.
  std::optional<node> node_in(const open_group& group, int64_t number) const;

  /// A listed node, or any of an open group.
  std::optional<node> node_named(std::string_view name) const;

  /// The node that has the worker or peer of that rank.
  std::optional<node> node_of_trainer(int rank) const;
};

node_tables read_nodes(document& file, const simulated_machine& machine);

/// 7 for "spot-7".
std::optional<int64_t> number_in_name(std::string_view name);

/// A line that differs if the nodes' names or actors do.
std::string outline_of(const std::vector<node>& nodes);

} // namespace starling::config
