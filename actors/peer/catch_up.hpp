#pragma once

#include <starling/actors/algorithms/mixing/peer_model.hpp>
#include <starling/actors/peer/neighbourhood.hpp>
#include <starling/actors/protocol/observer.hpp>

namespace starling::gossip {

/// How a peer copies a model when it is late, has restarted or has fallen behind. Each neighbour
/// answers a request once, with its own model: a seed.
class catch_up {
public:
  enum class occasion : uint8_t { start, training, none };

  /// The references must outlive it.
  catch_up(const settings& keys, peer_model& own, neighbourhood& others, const communicator& comm,
           observer& host)
      : keys_(keys),
        own_(own),
        neighbours_(others),
        comm_(comm),
        host_(host),
        has_model_(own.step > 0) {}

  /// Answers the neighbours that ask, and asks if this peer needs to. Returns whether the peer has
  /// just copied a model.
  bool advance(occasion now);
  void tick();
  void note(const view_change& change);

  void forget(int rank) { served_.erase(rank); }

  /// Whether the peer's own model is stale, so that it has asked its neighbours for theirs.
  bool wants_model() const { return wants_model_; }
  /// The number of the open request, or 0.
  int64_t request() const { return wants_model_ ? requests_ : 0; }
  /// The step of the last model that the peer has copied.
  int64_t copied_step() const { return copied_step_; }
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

  const settings& keys_;
  peer_model& own_;
  neighbourhood& neighbours_;
  const communicator& comm_;
  observer& host_;
  bool has_model_;
  bool wants_model_ = false;
  bool has_copied_ = false;
  bool has_given_up_ = false;
  int64_t copied_step_ = 0;
  int64_t requests_ = 0;
  int64_t ticks_ = 0;
  std::map<int, peer_values> seeds_;
  std::map<int, int64_t> served_; ///< The last request of each neighbour that has been answered.
};

} // namespace starling::gossip
