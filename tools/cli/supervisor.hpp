#pragma once

#include <starling/tools/cli/commands.hpp>

namespace starling::cli {

/// Starts a child for each node, as launch/supervised.hpp describes: the user's command if
/// there is one and the node trains, else `starling node`. It returns the run's exit code and
/// leaves no process.
int supervise(const plan& run, const std::filesystem::path& settings, const options& given);

} // namespace starling::cli
