#pragma once

#include <string>
#include <vector>

#include <starling/config/document.hpp>

namespace starling::gossip {

struct edge {
  int peer = 0;
  double weight = 0; ///< The share of the sender's model that crosses it.
};

/// Who sends to whom in each step. The file fixes it, so every peer works out the same.
class topology {
public:
  /// Reads `topology`, by default `usual`, and its keys. Refuses a graph that is not connected.
  static topology read(const config::section& keys, int peers, const std::string& usual);

  /// In the order of the slots. A peer may come twice, and in `out` the sender itself may.
  std::vector<edge> out(int rank, int64_t step) const;
  std::vector<edge> in(int rank, int64_t step) const;

  /// Those that it sends to or hears from in any step, rising.
  std::vector<int> neighbours(int rank) const;
  bool ever_sends(int from, int to) const;

  /// Whether it leaves the inviting to its neighbours.
  bool is_passive(int rank) const { return is_bipartite_ && rank % 2 == 0; }

  int size() const { return size_; }
  const std::string& name() const { return name_; }

  /// Whether every step is the same, and each edge has its reverse at the same weight.
  bool is_symmetric() const;
  /// Whether what each peer receives adds up to a whole model, as what it gives away does.
  bool is_balanced() const;

  /// No two peers are more hops apart, over edges in either direction.
  int diameter_bound() const;

  /// After so many steps, they repeat.
  int64_t period() const;
  /// Whether it looks the same from every rank.
  bool is_circulant() const { return out_.empty(); }

private:
  void read_offsets(const config::section& keys);
  void read_edges(const config::section& keys);
  bool connect(int from, int to);
  void connect_as_torus();
  void connect_as_listed(const config::section& keys, bool is_directed);
  bool reads_metropolis(const config::section& keys, bool is_usual) const;
  bool is_two_way() const;
  int offset_at(int64_t step, int slot) const;

  std::string name_;
  int size_ = 1;
  bool is_bipartite_ = false;
  // A circulant graph is a list of offsets, of which each step takes the
  // next `slots_`. Any other has its edges spelt out.
  std::vector<int> offsets_;
  int slots_ = 0;
  std::vector<std::vector<edge>> out_;
  std::vector<std::vector<edge>> in_;
};

/// 1 − |λ₂|: the share of the peers' disagreement that a step removes, in the long run.
double spectral_gap(const topology& graph);

} // namespace starling::gossip
