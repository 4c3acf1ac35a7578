#pragma once

#include <starling/actors/protocol/messages.hpp>
#include <starling/runtime/storage/folder/run_folder.hpp>

// Where the processes of several servers share a folder, each puts its model and summary in its own
// nodes/NAME, and one of those becomes the run's.

namespace starling {

/// What a summary.json says, if it is there.
std::optional<run_status> recorded_status(const std::filesystem::path& summary);

/// The cause that it gives, if the run has failed.
std::optional<std::string> recorded_error(const std::filesystem::path& summary);

/// Whether it is of a run that has finished, after so many steps or more.
bool has_finished(const std::filesystem::path& summary, int64_t steps);

/// Of the results at the top of the folder. They are safe by then, so a failure is only a warning.
void write_report(const run_folder& folder);

/// Moves the best result to the top of the folder: at once if it is finished, and has most of the
/// peers if there are any; otherwise the furthest on, when the last server or peer leaves. This
/// process has then left.
void publish_best_result(run_folder& folder);

/// Marks a finished run as failed, in its summary and its report. The model stays.
void revoke_success(const run_folder& folder, const std::string& reason);

} // namespace starling
