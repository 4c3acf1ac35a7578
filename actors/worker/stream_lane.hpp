#pragma once

#include <starling/actors/algorithms/optimizers/local_steps.hpp>
#include <starling/actors/worker/server_session.hpp>

namespace starling {

/// What a streaming worker has of one fragment.
struct stream_lane {
  /// A push that the server has not answered.
  struct flight {
    push sent;
    carry after; ///< If it is used.
    /// The worker has dropped its own values since, so the answer replaces them.
    bool is_void = false;
  };

  /// The server's last call for this fragment.
  struct summons {
    int64_t round = 0;
    duration due{};
  };

  weights base;    ///< The shared values that the next change is from.
  int64_t seq = 0; ///< These two came with them.
  int64_t version = 0;
  carry residual;
  step_tally tally; ///< Of the steps since the last push.
  std::optional<flight> under_way;
  std::optional<job> arrived; ///< Until it is merged.
  summons call;
  int64_t delay = 0; ///< The steps that were taken while the last push was under way.

  int64_t sent_at() const { return under_way.value().sent.stream.value().clock; }

  saved_state save() const;
  /// Throws `std::runtime_error` unless it is of a fragment like `model`, which has this index.
  static stream_lane load(const saved_state& in, const weights& model, uint8_t fragment);
};

} // namespace starling
