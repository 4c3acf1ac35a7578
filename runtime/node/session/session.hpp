#pragma once

#include <starling/runtime/node/hosting/options.hpp>

namespace starling {

/// Runs this process's part of a cluster to its end: shows progress, answers requests to stop, and
/// writes the results if a server is here. Throws `name_taken` if a server's node has another
/// process under this node's name.
ending host(const plan& run, node_role part, run_folder& folder, const host_options& given);

} // namespace starling
