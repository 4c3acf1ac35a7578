#pragma once

#include <starling/runtime/node/plan/plan.hpp>

namespace starling {

/// The machines of a run, all alike, the server's too.
struct machine_speeds {
  double bytes_per_second = 0; ///< Each way.
  duration round_trip{};
  duration step_time{};
};

/// What a run under `sync` will make of such machines, worked out from its bytes.
struct forecast {
  double share_computing = 0; ///< Of a worker's time.
  int64_t local_steps = 1;
  duration round_time{};
};

/// The plan has its model.
forecast forecast_of(const plan& run, const machine_speeds& speeds);

/// What the parameters in a model message come to, and whether that is only a bound.
std::pair<size_t, bool> download_bytes(const plan& run);

} // namespace starling
