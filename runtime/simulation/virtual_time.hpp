#pragma once

#include <starling/runtime/node/hosting/options.hpp>

// From a plan to a simulated run with all its results. node/launch/launch.hpp is the counterpart.

namespace starling {

/// Makes the folder ready.
std::unique_ptr<run_folder> prepare_simulation(plan& run, const host_options& given);

/// Runs a session whose actors are in a `simulation`, until the run ends.
ending run_simulation(const plan& run, run_folder& folder, const host_options& given);

} // namespace starling
