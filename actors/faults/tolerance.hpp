#pragma once

#include <starling/actors/algorithms/aggregation/robust_aggregation.hpp>
#include <starling/actors/faults/fault.hpp>

namespace starling {

/// Why the run may not reach its last step under this plan. It errs on the side of warning: if
/// there is no such reason, the run does reach it, unless the training itself diverges.
std::optional<std::string> why_not_tolerated(const fault_plan& faults,
                                             const config::cluster& cluster,
                                             const robust_aggregation& aggregation);

} // namespace starling
