#pragma once

#include <starling/runtime/node/hosting/node.hpp>
#include <starling/runtime/node/output/summary.hpp>
#include <starling/runtime/node/output/tensorboard.hpp>
#include <starling/runtime/node/plan/plan.hpp>
#include <starling/runtime/storage/folder/atomic_file.hpp>
#include <starling/runtime/storage/folder/run_folder.hpp>

namespace starling {

/// Evaluates a server's snapshots, and writes its measurements, model and summary. Failures throw
/// `std::runtime_error`.
class recorder {
public:
  /// An evaluation ends early, with no score, once `gives_up` returns true.
  recorder(const plan& run, const placement& where, const run_folder& folder, line_log& metrics,
           std::function<bool()> gives_up);

  void record(const timed_push& item) { pushes_.append(to_json(item)); }
  /// Returns the loop's score, if the metrics are one.
  std::optional<test_score> record(const timed_metrics& item);
  /// Returns the measurement with its score in place of its snapshot.
  const measurement& record(measurement point);
  void record(const final_model& trained);

  /// Writes the summary.
  run_summary finish(run_result result, std::optional<std::string> trace_sha256,
                     const devices_by_node& devices) const;

private:
  const plan& plan_;
  const run_folder& folder_;
  std::function<bool()> gives_up_;
  line_log& metrics_;
  line_log pushes_;
  tensorboard_log tensorboard_;
  std::unique_ptr<learner> evaluator_; ///< Null for an external model, which its workers score.
  std::optional<std::pair<int64_t, test_score>> reported_score_; ///< With its step.
  measurement last_;
  std::optional<std::string> model_sha256_;
};

/// The settings in force, as a cluster file.
std::string settings_text(const plan& run);

} // namespace starling
