#pragma once

#include <map>

#include <starling/actors/algorithms/codecs/payload.hpp>
#include <starling/actors/protocol/messages.hpp>

// Momentum masking under `true_topk`. Once a weight has been stepped, the momentum that led there
// has had its effect, and would only overshoot. The server chose those weights, so it has to tell
// the workers whose gradients took part.

namespace starling {

/// The choices that one worker has yet to hear of.
class pending_masks {
public:
  void add(int64_t step, shared_sparse chosen) { by_step_[step] = std::move(chosen); }

  /// The worker has computed on this version, and so has had all up to it.
  void note_delivery(int64_t version) {
    by_step_.erase(by_step_.begin(), by_step_.upper_bound(version));
  }

  void attach_to(model& message) const;

  void save(saved_state& out, const std::string& prefix) const;
  void restore(const saved_state& in, const std::string& prefix, size_t size);

private:
  std::map<int64_t, shared_sparse> by_step_;
};

/// The indices that more than `faulty` of these models have in a mask from after `version`.
std::vector<uint32_t> agreed_mask(std::span<const model> offers, int64_t version, size_t size,
                                  int faulty);

} // namespace starling
