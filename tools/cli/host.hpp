#pragma once

#include <starling/runtime/node.hpp>
#include <starling/runtime/output/run_folder.hpp>
#include <starling/tools/cli/commands.hpp>

namespace starling::cli {

/// Runs this process's part of a cluster to its end: shows progress, answers signals, and writes
/// the results if a server is here. Returns the exit code. Throws `name_taken` if a server's
/// node has another process under this node's name.
int host(const plan& run, node_role part, run_folder& folder, const options& given);

} // namespace starling::cli
