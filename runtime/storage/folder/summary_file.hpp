#pragma once

#include <filesystem>

#include <starling/actors/protocol/messages.hpp>

// What a summary.json on the disk says of its run. The file may be missing or damaged.

namespace starling {

std::optional<run_status> recorded_status(const std::filesystem::path& summary);

/// The cause of the run's failure, if it has failed.
std::optional<std::string> recorded_error(const std::filesystem::path& summary);

/// Orders the results of the servers or peers that share a folder. The greater is the better.
struct result_merit {
  bool is_finished = false;
  int64_t steps = -1;
  double share_of_peers = 1; ///< Whose models went into the result.

  auto operator<=>(const result_merit&) const = default;
};

result_merit merit_of(const std::filesystem::path& summary);

/// Whether the run has finished, after so many steps or more.
bool has_finished(const std::filesystem::path& summary, int64_t steps);

/// Whether a run has started in the folder `root`, and has not finished.
bool holds_unfinished_run(const std::filesystem::path& root);

/// Rewrites the summary, which must be there.
void mark_as_failed(const std::filesystem::path& summary, const std::string& reason);

} // namespace starling
