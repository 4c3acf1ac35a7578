#pragma once

#include <starling/actors/protocol/observer.hpp>

// Choosing the result that stands at the top of the run's folder, with its report.
//
// Where several processes with servers or peers share the folder, each writes its model and summary
// to its own nodes/NAME, and the best of those is moved to the top.

namespace starling {

class progress_display;
class run_folder;
struct run_summary;

/// Publishes the summary that this process has just written, and tells the user where it is. In a
/// `local_run`, the supervisor moves it to the top before the user gets the terminal back.
void publish(const run_summary& summary, run_folder& folder, const progress_display& display,
             bool local_run);

/// This process leaves the shared folder. A finished result that has most of the peers, if there
/// are any, moves to the top at once. Else the last process to leave moves the furthest on.
void publish_best_result(run_folder& folder);

/// Leaves a summary for a run that has ended with no server to report on it, unless there is one.
void record_ending(run_folder& folder, const ending& end);
void record_failure(run_folder& folder, std::string reason);

/// Marks a finished run as failed, in its summary and its report. The model stays.
void revoke_success(const run_folder& folder, const std::string& reason);

} // namespace starling
