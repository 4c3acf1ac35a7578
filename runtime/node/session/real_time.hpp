#pragma once

#include <starling/runtime/node/hosting/options.hpp>

namespace starling {

/// Runs a session whose actors are on real threads and sockets, and which answers operators.
ending run_in_real_time(const plan& run, node_role part, run_folder& folder,
                        const host_options& given, bool joins_live_run = false);

} // namespace starling
