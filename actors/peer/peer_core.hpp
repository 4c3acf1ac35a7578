#pragma once

#include <starling/actors/algorithms/mixing/model_age.hpp>
#include <starling/actors/algorithms/mixing/peer_model.hpp>
#include <starling/actors/peer/neighbourhood.hpp>
#include <starling/actors/peer/peer.hpp>

namespace starling::gossip {

/// Peers that have trained together are seldom further apart, even if they are interrupted.
constexpr int64_t steps_apart_max = 32;

/// What a peer's behaviours share: its state, and its ways to the outside.
struct peer_core {
  explicit peer_core(peer_setup given);
  peer_core(const peer_core&) = delete;
  peer_core& operator=(const peer_core&) = delete;

  peer_setup setup;
  const settings& keys = *setup.gossip;
  peer_model own;
  neighbourhood others{keys, setup.out, setup.timing};
  bool is_mixing = keys.is_enabled;
  bool wants_model = false; ///< Its own is stale, and it has asked its neighbours for theirs.
  int64_t copied_step = 0;  ///< Of the last model that it has copied.
  uint64_t assignment_id = setup.out.incarnation();
  int64_t checkpoints = 0;
  duration now{};       ///< When the message in hand arrived.
  duration step_time{}; ///< How long the last gradient took.

  int rank() const { return setup.out.self().rank; }
  int64_t steps() const { return setup.training.steps; }

  bool is_stale(double age, double fresh) const { return gossip::is_stale(age, fresh, steps()); }
  /// Whether this peer should copy a model of that age, rather than mix with it.
  bool is_behind(double age) const { return is_mixing && is_stale(own.age, age); }

  /// Has the trainer compute that batch at the model as it is now.
  void assign(int64_t batch);
  /// Has it evaluate the peers' shared model. Returns false if it cannot.
  bool have_scored(const merged_model& shared) const;
  void send(int to, packet message) { setup.out.send(member::peer(to), std::move(message)); }
  bool has_waited_too_long(int64_t ticks) const {
    return setup.timing.outlasts(ticks, keys.timeout);
  }
  void announce(member subject, event_kind kind, std::string text, bool is_trouble = false) const;
  status_report status(std::string_view own_state) const;

  /// Moves on to a later step, or the end.
  void skip_to(int64_t step) { own.step = std::clamp(step, own.step, steps()); }
};

} // namespace starling::gossip
