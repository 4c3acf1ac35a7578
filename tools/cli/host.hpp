#pragma once

#include <starling/runtime/node.hpp>
#include <starling/runtime/output/run_folder.hpp>
#include <starling/tools/cli/commands.hpp>

namespace starling::cli {

/// Runs this process's part of a cluster to its end: shows progress, answers signals, and writes
/// the results if the server is here. Returns the exit code.
int host(const plan& run, node_role part, const run_folder& folder, const options& given);

} // namespace starling::cli
