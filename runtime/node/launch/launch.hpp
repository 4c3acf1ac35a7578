#pragma once

#include <starling/runtime/node/hosting/options.hpp>

// From a plan to the one node that a process runs.

namespace starling {

/// Why the node may not listen where its table says, if so.
std::optional<config::error> objection_to_listening(const plan& run, const config::node& spec);

/// Why the metrics may not be served where the file says, if so.
std::optional<config::error> objection_to_metrics(const plan& run);

/// Makes `folder` ready for the results of `hubs`, once it is sure that the run may use it.
/// Returns whether another server has done so.
bool prepare_results(plan& run, const std::vector<config::node>& hubs, run_folder& folder,
                     const host_options& given);

/// Settles `resume`, for one who `resumes_if_unfinished`.
void settle_resuming(const plan& run, host_options& given);

/// For a whole cluster on this machine: settles its threads, and makes its folder ready.
std::unique_ptr<run_folder> prepare_cluster(plan& run, const host_options& given);

/// Runs all of it in this process, to its end.
ending run_cluster(const plan& run, run_folder& folder, const host_options& given);

/// Runs the first of `candidates` that no other process does, to its end.
ending run_node(plan& run, const std::vector<config::node>& candidates, const host_options& given);

} // namespace starling
