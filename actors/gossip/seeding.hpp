#pragma once

#include <starling/actors/gossip/peer_core.hpp>

namespace starling::gossip {

/// How a peer that is late, or has restarted, gets a model: each neighbour that is asked sends its
/// own once.
class seeding {
public:
  seeding(peer_core& core, bool has_checkpoint) : core_(core), has_model_(has_checkpoint) {}

  /// Whether this peer must not start yet, since the others have a model that is further on.
  bool is_wanted() const;

  /// Answers the neighbours that ask. Takes their seeds if it `may_adopt`, and else drops them.
  void advance(bool may_adopt);
  void tick() { ticks_ += is_wanted() ? 1 : 0; }

private:
  int64_t run_time() const;
  void adopt();

  peer_core& core_;
  bool has_model_;
  bool is_over_ = false;
  int64_t ticks_ = 0;
  std::map<int, transfer> seeds_;
  std::map<int, uint64_t> served_; ///< The incarnation of each neighbour that has had a seed.
};

} // namespace starling::gossip
