#pragma once

#include <starling/actors/peer/catch_up.hpp>
#include <starling/actors/peer/peer_trainer.hpp>

namespace starling::gossip {

/// A gossip algorithm: when a peer computes, and how it mixes what its neighbours send.
class mixer {
public:
  /// All must outlive the mixer.
  struct references {
    const peer_setup& setup;
    peer_model& own;
    neighbourhood& others;
    const catch_up& copying;
    peer_trainer& trainer;
    communicator& comm;
    const duration& now;
  };

  explicit mixer(const references& to)
      : setup_(to.setup),
        keys_(*to.setup.gossip),
        own_(to.own),
        neighbours_(to.others),
        copying_(to.copying),
        trainer_(to.trainer),
        comm_(to.comm),
        now_(to.now) {}
  virtual ~mixer() = default;

  virtual void begin() = 0;
  /// Takes the gradient that it asked for, or an empty one if that was not finite.
  virtual void take(const tensor& gradient) = 0;
  /// Does whatever the last input has made due, also after the last step.
  virtual void advance() = 0;

  /// Takes a message from a live neighbour that the peer has no other use for.
  virtual void hear(const packet& /*message*/) {}
  virtual void note(const view_change& /*change*/) {}
  /// The peer has copied a model, in place of its stale one.
  virtual void note_copy() = 0;
  virtual void tick() {}
  /// Comes about once a step.
  virtual void nudge() {}

  /// When `advance` is to be called even if nothing happens.
  virtual std::optional<duration> alarm() const { return std::nullopt; }
  /// Whether the peer has taken its last step.
  virtual bool is_done() const = 0;
  /// Whether, besides, it expects nothing more of its neighbours.
  virtual bool is_settled() const { return true; }

protected:
  bool has_waited_too_long(int64_t ticks) const {
    return comm_.timing().outlasts(ticks, keys_.timeout);
  }

  const peer_setup& setup_;
  const settings& keys_;
  peer_model& own_;
  neighbourhood& neighbours_;
  const catch_up& copying_;
  peer_trainer& trainer_;
  communicator& comm_;
  const duration& now_;
};

/// `adpsgd`.
std::unique_ptr<mixer> make_pairwise_mixer(const mixer::references& to);
/// `learn`.
std::unique_ptr<mixer> make_all_to_all_mixer(const mixer::references& to);
/// All the others.
std::unique_ptr<mixer> make_lockstep_mixer(const mixer::references& to);

} // namespace starling::gossip
