#pragma once

#include <algorithm>
#include <cstdint>

#include <starling/config/cluster.hpp>

namespace starling {

/// The beat to which actors send heartbeats and measure their waits.
///
/// A wait is counted in an actor's own ticks, not read from a clock. So an actor that was itself
/// frozen or starved does not wake to find everyone else overdue.
struct liveness_timing {
  duration tick;
  duration timeout;
  duration join_timeout;

  static liveness_timing of(const config::network_table& network) {
    return {.tick = std::min<duration>(network.timeout / 10, std::chrono::seconds(1)),
            .timeout = network.timeout,
            .join_timeout = network.join_timeout};
  }

  /// Whether a wait that has seen so many ticks, the first perhaps at once, has lasted `limit`.
  bool outlasts(int64_t ticks, duration limit) const { return tick * (ticks - 1) >= limit; }
};

} // namespace starling
