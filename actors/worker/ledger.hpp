#pragma once

#include <starling/actors/algorithms/codecs/gradient_filter.hpp>

namespace starling {

/// What a worker remembers from one push to the next. No tensor in it is ever written again.
struct worker_state {
  carry filter;
  saved_state optimizer; ///< That of its local steps.
  int64_t kept_seq = 0;  ///< Its last push that the server kept, which names this state.
  int64_t version = 0;   ///< Of the model that that push was computed at.
};

/// What a worker knows of its earlier pushes when it is asked for another.
struct receipt {
  int64_t next_seq = 0;
  int64_t kept_seq = 0;     ///< The last that is in the server's model, or waits there to be.
  bool is_rejected = false; ///< The last one sent did not pass validation.
};

/// A worker's state before and after its last push, until the fate of that is known. This is what
/// keeps error feedback exact: each value is in the model, on its way there, or in the residual.
///
/// A server can take a checkpoint without asking anyone, since one of the two states belongs to it.
class ledger {
public:
  const worker_state& settled() const { return settled_; }

  /// `after` has the numbers of the push. Its payload is kept only if it may have to be taken back.
  void record(worker_state after, tensor payload);

  /// Whether either state goes with a server that has last kept this push.
  bool matches(int64_t kept_seq) const;

  /// Leaves one state, for the next push to start from.
  void settle(const receipt& known, const gradient_filter& filter);

  void replace_carry(carry next) { settled_.filter = std::move(next); }

  saved_state save() const;
  /// Throws `std::runtime_error` unless it is of a model like `parameters`.
  static ledger load(const saved_state& in, const tensor& parameters);
  /// `matches`, for one that is saved. A streaming worker can use its state with any server.
  static bool saved_matches(const saved_state& in, int64_t kept_seq);

private:
  worker_state settled_;
  std::optional<worker_state> pushed_;
  tensor payload_;
};

} // namespace starling
