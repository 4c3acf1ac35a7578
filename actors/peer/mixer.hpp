#pragma once

#include <starling/actors/peer/peer_core.hpp>

namespace starling::gossip {

/// An algorithm: when a peer computes, and how it mixes. It takes the transfers from the channels.
class mixer {
public:
  explicit mixer(peer_core& core) : core_(core) {}
  virtual ~mixer() = default;

  virtual void begin() = 0;
  /// Takes the gradient that it asked for, or an empty one if that was not finite.
  virtual void take(const tensor& gradient) = 0;
  /// Does whatever the last message has made due. Also after the last step.
  virtual void advance() = 0;

  virtual void hear(const invitation& /*message*/) {}
  virtual void hear(const snapshot& /*message*/) {}
  virtual void note(const neighbourhood::change& /*change*/) {}
  /// The peer has copied a model, in place of its stale one.
  virtual void note_copy() = 0;
  virtual void tick() {}
  /// Comes about once a step, for asking after what may have been lost.
  virtual void nudge() {}
  /// When `advance` is to be called even if nothing happens.
  virtual std::optional<duration> alarm() const { return std::nullopt; }

  /// Whether it has taken its last step.
  virtual bool is_done() const = 0;
  /// Whether, besides, it expects nothing more of its neighbours.
  virtual bool is_settled() const { return true; }

protected:
  peer_core& core_;
};

/// `adpsgd`.
std::unique_ptr<mixer> make_pairwise_mixer(peer_core& core);
/// `learn`.
std::unique_ptr<mixer> make_all_to_all_mixer(peer_core& core);
/// All others.
std::unique_ptr<mixer> make_lockstep_mixer(peer_core& core);

} // namespace starling::gossip
