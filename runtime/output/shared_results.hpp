#pragma once

#include <starling/actors/messages.hpp>
#include <starling/runtime/output/run_folder.hpp>

// Where the processes of several servers share a folder, each puts its model and summary in its own
// nodes/NAME, and one of those becomes the run's.

namespace starling {

/// What a summary.json says, if it is there.
std::optional<run_status> recorded_status(const std::filesystem::path& summary);

/// Moves the best result to the top of the folder: one that is finished at once, and otherwise that
/// with the most steps, when the last server leaves. This process has then left.
void publish_best_result(run_folder& folder);

} // namespace starling
