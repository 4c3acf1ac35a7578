#pragma once

#include <starling/runtime/output/run_folder.hpp>
#include <starling/runtime/output/summary.hpp>
#include <starling/runtime/plan.hpp>

namespace starling {

/// Evaluates a server's snapshots and writes the run's files. Failures throw `std::runtime_error`.
class recorder {
public:
  /// Writes cluster.toml, and begins metrics.jsonl.
  recorder(const plan& run, const run_folder& folder);

  void record(const timed_event& item);
  /// Returns the measurement with its score in place of its snapshot.
  const measurement& record(measurement point);

  /// Saves the model, if any step was taken, and the summary. A model that cannot be saved makes
  /// the run a failed one.
  run_summary finish(server_result result) const;

private:
  const plan& plan_;
  const run_folder& folder_;
  file_descriptor metrics_;
  std::unique_ptr<learner> evaluator_;
  measurement last_;
};

/// Leaves a summary for a run that failed with no server to report on it.
void record_failure(const run_folder& folder, const std::string& reason);

} // namespace starling
