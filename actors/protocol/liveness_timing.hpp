#pragma once

#include <algorithm>

#include <starling/config/cluster.hpp>

namespace starling {

/// How often members send heartbeats, and how long they wait for each other.
///
/// A member counts a wait in its own ticks, and does not read it from a clock. So a member that was
/// itself frozen or starved does not wake to find all the others overdue.
struct liveness_timing {
  duration tick;
  duration timeout;
  duration join_timeout;

  static liveness_timing of(const config::network_table& network) {
    return {.tick = std::min<duration>(network.timeout / 10, std::chrono::seconds(1)),
            .timeout = network.timeout,
            .join_timeout = network.join_timeout};
  }

  /// How long a transfer may make no progress. It is longer than `timeout`, since it takes three
  /// messages in a row to replace a lost transfer, and only one to show a sign of life.
  duration stall_timeout() const { return 3 * timeout; }

  /// Whether a wait that has seen so many ticks, the first perhaps at once, has lasted `limit`.
  bool outlasts(int64_t ticks, duration limit) const { return tick * (ticks - 1) >= limit; }
};

} // namespace starling
