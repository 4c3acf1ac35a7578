#pragma once

#include <string>

#include <starling/runtime/node/progress/monitor.hpp>
#include <starling/runtime/transport/admission/hello.hpp>

// The run's results as JSON text. A number that is unknown or not finite is null.

namespace starling {

struct run_summary {
  run_result result;
  measurement last;
  std::optional<std::string> model_sha256;
  std::optional<std::string> trace_sha256; ///< Of a simulation.
  std::map<int, test_score> peer_scores;
  std::map<std::string, wire::device_note> devices; ///< By actor, as far as they are known.
  std::map<std::string, std::string> nodes;         ///< By actor, in an open run.
};

/// summary.json.
std::string to_json(const run_summary& summary, const std::optional<std::string>& id = {});

/// A line of metrics.jsonl.
std::string to_json(const measurement& point);
std::string to_json(const timed_event& item);
std::string to_json(const timed_metrics& item);

/// A line of pushes.jsonl.
std::string to_json(const timed_push& item);

} // namespace starling
