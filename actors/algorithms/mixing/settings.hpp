#pragma once

#include <starling/actors/algorithms/mixing/topology.hpp>
#include <starling/config/cluster.hpp>

namespace starling::gossip {

/// The limit of gossip.max_unacked.
constexpr int64_t unacked_max = 16;

/// Of a run whose peers come and go.
struct open_settings {
  int listed = 1;                ///< The peers of the ranks below this are in the file.
  std::optional<int64_t> needed; ///< For the run to start, if not those that are started with it.
  /// The length is in epochs, so it takes fewer steps of each peer when more are there.
  bool counts_data = false;
};

/// [gossip], apart from `algorithm`, which other tables depend on and so is read with [protocol].
struct settings {
  config::gossip_kind algorithm = config::gossip_kind::adpsgd;
  topology graph; ///< In an open run, only its size counts: that which the length is planned for.
  std::optional<open_settings> open;
  int diameter = 0;
  int absent_max = 0; ///< A peer starts without so many of its neighbours.
  bool is_enabled = true;
  duration timeout{};
  std::optional<duration> resend_interval;
  int64_t max_unacked = 4;

  std::optional<duration> pause;
  bool overlaps = false;
  double min_weight = 0.25;
  std::optional<double> consensus_step; ///< By default, it follows from the codec.
  std::optional<double> clip_radius;    ///< None if it adapts.
  bool is_non_iid = false;
  int liars = 0; ///< How many of a peer's neighbours may lie.

  bool distrusts() const {
    return algorithm == config::gossip_kind::clipped_gossip ||
           algorithm == config::gossip_kind::learn;
  }

  /// As `merge_reports` takes it: nothing if the peers trust each other.
  std::optional<int> liars_feared() const {
    return distrusts() ? std::optional(liars) : std::nullopt;
  }

  /// Null unless the protocol is gossip. `byzantine` is that of [aggregation].
  static std::shared_ptr<const settings> read(config::document& file,
                                              const config::cluster& cluster, int byzantine);
};

} // namespace starling::gossip
