#pragma once

#include <starling/runtime/hosting/options.hpp>

// From a plan to the one node that a process runs.

namespace starling {

/// The node that `given` names, all those of a group, or else the one at the launcher's rank.
/// Throws `config::error`.
std::vector<config::node> nodes_to_try(const plan& run, const host_options& given);

/// The launcher's LOCAL_RANK, or 0.
int local_rank();

/// Why the node may not listen where its table says, if so.
std::optional<config::error> objection_to_listening(const plan& run, const config::node& spec);

/// Makes `folder` ready for the results of `hubs`, once it is sure that the run may use it.
/// Returns whether another server has done so.
bool prepare_results(plan& run, const std::vector<config::node>& hubs, run_folder& folder,
                     const host_options& given);

/// Runs the first of `candidates` that no other process does, to its end.
ending run_node(plan& run, const std::vector<config::node>& candidates, const host_options& given);

} // namespace starling
