#pragma once

#include <array>
#include <cstdint>

namespace starling {

/// What a peer has done so far.
struct peer_counters {
  int64_t steps = 0; ///< Gradients applied.
  int64_t examples = 0;
  int64_t exchanges = 0; ///< Models or shares of neighbours that it has mixed in or copied.
  int64_t missed = 0;    ///< Those that it has had to do without.
  int64_t duplicate = 0;
  int64_t non_finite = 0;
  int64_t malformed = 0;
  int64_t bytes = 0;
  int64_t liveness_bytes = 0;
};

/// In the order in which they are saved.
inline constexpr std::array counter_fields{
    &peer_counters::steps,     &peer_counters::examples,  &peer_counters::exchanges,
    &peer_counters::missed,    &peer_counters::duplicate, &peer_counters::non_finite,
    &peer_counters::malformed, &peer_counters::bytes,     &peer_counters::liveness_bytes};

} // namespace starling
