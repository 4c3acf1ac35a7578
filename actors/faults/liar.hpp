#pragma once

#include <starling/actors/algorithms/aggregation/robust_aggregation.hpp>
#include <starling/actors/algorithms/codecs/gradient_filter.hpp>
#include <starling/actors/faults/fault.hpp>
#include <starling/actors/protocol/messages.hpp>
#include <starling/actors/protocol/trainer.hpp>

namespace starling {

/// What an attacker knows of the run.
struct attack_surface {
  uint64_t seed = 0;
  robust_aggregation aggregation;
  gradient_filter filter;
  /// Whether what the honest send is one gradient each, which an attacker can estimate by itself.
  bool sends_gradients = true;
  bool has_fragments = false;        ///< If so, a gradient is forged before its worker cuts it up.
  std::vector<compression> streamed; ///< Under streaming, the codecs of each fragment.
};

/// The payload that a worker under `plan` sends in place of that of `own`: it forges from what the
/// server would decode, and keeps to the codec. With no honest payloads, it takes its own for them.
tensor forged_gradient(const fault& plan, const attack_surface& known, const push& own,
                       std::span<const tensor> honest);

/// In a simulation, the attackers see what the honest workers send, and get in before the last.
class accomplice {
public:
  virtual ~accomplice() = default;

  /// Forges and delivers this push, once enough is known of its round.
  virtual void conspire(push own, std::shared_ptr<const fault> plan) = 0;
};

/// Carries out an `attack` fault for one worker, server or peer, which itself stays honest.
class liar {
public:
  liar(std::shared_ptr<const fault> plan, attack_surface known, std::shared_ptr<accomplice> helper);

  const fault& plan() const { return *plan_; }

  /// What the trainer gets in place of `work`.
  assignment corrupt(assignment work);

  /// Takes the trainer's result. Without an accomplice, the honest gradients are estimated from f
  /// batches: this returns the next to compute, or else leaves the worker's own in `result`.
  std::optional<assignment> study(contribution& result);

  /// A peer knows of the honest only what its neighbours send it.
  void overhear(const packet& message);

  /// What is sent in place of `message`, if anything is now. `first` is the actor's first model.
  std::optional<packet> distort(packet message, const tensor& first);

private:
  void forge(contribution& result) const;
  std::optional<packet> distort(push message);
  tensor forged_model(const tensor& own, const tensor& first, int64_t step, member receiver);
  void forge_for_peer(tensor& values, peer_values::content what, const envelope& head, int64_t step,
                      const tensor& first);
  void forge_change(model& message, const tensor& first);

  std::shared_ptr<const fault> plan_;
  attack_surface known_;
  std::shared_ptr<accomplice> accomplice_;

  std::optional<assignment> studied_;
  contribution own_;
  std::vector<carry> carries_; ///< One for each batch, as each honest worker has its own.
  std::vector<tensor> estimates_;
  std::map<peer_values::content, std::map<int, tensor>> overheard_; ///< The newest, by sender.

  tensor last_own_; ///< With its forgery, which every receiver gets.
  tensor last_forged_;
};

} // namespace starling
