#pragma once

#include <starling/runtime/node/hosting/options.hpp>

// From a plan to a running process, in real time. simulation/virtual_time.hpp is the counterpart.

namespace starling {

/// For a whole cluster on this machine: shares out the cores, and makes the folder ready.
std::unique_ptr<run_folder> prepare_cluster(plan& run, const host_options& given);

/// Runs every node of a prepared cluster in this process, until the run ends.
ending run_cluster(const plan& run, run_folder& folder, const host_options& given);

/// Runs the first of `candidates` that no other process is running, until the run ends.
ending run_node(plan& run, const std::vector<config::node>& candidates, host_options given);

} // namespace starling
