#pragma once

#include <starling/actors/algorithms/mixing/peer_model.hpp>
#include <starling/actors/algorithms/mixing/settings.hpp>

namespace starling::gossip {

/// What a peer sends one neighbour in one step.
struct model_share {
  double weight = NAN;         ///< Under push-sum.
  tensor values;               ///< The model or, under `choco`, a change to its public copy.
  bool is_public_copy = false; ///< Under `choco`: the values are the whole copy.
  double age = 0;              ///< Of the sender's model.
};

/// What peers that work in steps send each other, and what they make of it.
class mixing_rule {
public:
  virtual ~mixing_rule() = default;

  /// The peer's optimizer has moved its parameters, which were these.
  virtual void note_step(peer_model& /*own*/, const tensor& /*before*/) {}

  /// A share for each of these neighbours, all different, in their order.
  virtual std::vector<model_share> push(peer_model& own, std::span<const edge> to) = 0;

  /// Takes a neighbour's shares in their order, each once. One of an earlier step, or of a
  /// stale model, `is_late`.
  virtual void take(peer_model& own, int from, const model_share& arrival, bool is_late) = 0;

  /// Ends a step. `from` are the neighbours that this peer is to be drawn towards.
  virtual void mix(peer_model& own, std::span<const edge> from) = 0;

  /// The neighbour has been lost or has restarted, and so may have missed shares.
  virtual void note_loss(int /*rank*/) {}

  /// The peer has copied a model, in place of its stale one.
  virtual void note_copy(const peer_model& /*own*/) {}

  /// The step is not as the graph plans it: a neighbour has gone or come, or a share is late,
  /// missing or held back.
  virtual void note_upheaval() {}
};

/// For `dpsgd`, `sgp`, `clipped_gossip` or `choco`. Only the last uses the codec.
std::unique_ptr<mixing_rule> make_mixing_rule(const settings& given, const compression& codecs,
                                              config::codec_kind kind);

} // namespace starling::gossip
