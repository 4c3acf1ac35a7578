#pragma once

#include <starling/actors/peer/peer_core.hpp>

namespace starling::gossip {

/// How a peer copies a model when it is late, has restarted or has fallen behind. Each neighbour
/// answers a request once, with its own model: a seed.
class catch_up {
public:
  enum class occasion : uint8_t { start, training, none };

  catch_up(peer_core& core, bool has_checkpoint) : core_(core), has_model_(has_checkpoint) {}

  /// Answers the neighbours that ask, and keeps `peer_core::wants_model` up to date. Returns
  /// whether the peer has just copied a model.
  bool advance(occasion now);
  void tick() { ticks_ += core_.wants_model ? 1 : 0; }

  /// The number of the open request, or 0.
  int64_t request() const { return core_.wants_model ? requests_ : 0; }
  /// Whether the peer is to start from its own model, since too few neighbours have sent theirs.
  bool has_given_up() const { return has_given_up_; }

private:
  bool is_late() const;
  bool is_behind() const;
  void serve(int rank, const neighbour& other);
  void take_seeds(int rank, neighbour& other, occasion now);
  int seeds_needed(occasion now) const;
  int64_t run_time() const;
  void adopt(occasion now);

  peer_core& core_;
  bool has_model_;
  bool has_copied_ = false;
  bool has_given_up_ = false;
  int64_t requests_ = 0;
  int64_t ticks_ = 0;
  std::map<int, transfer> seeds_;
  std::map<int, std::pair<uint64_t, int64_t>> served_; ///< Each one's incarnation and request.
};

} // namespace starling::gossip
