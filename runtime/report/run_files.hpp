#pragma once

#include <array>
#include <cmath>
#include <filesystem>
#include <map>
#include <set>
#include <string>
#include <vector>

// What a run's folder says. A number that is missing, null or of another type is NaN.

namespace starling::reporting {

struct sample {
  double step, seconds, bytes, value;
};

/// A line of metrics.jsonl with an `event`. Older folders have only the first three fields.
struct logged_event {
  double seconds;
  std::string kind;
  std::string text;  ///< It is only ever shown.
  std::string fault; ///< The kind of the planned fault that begins or ends.
  bool has_duration = false;
  bool has_witness = false; ///< Only one worker says that its server is lost.
};

struct actor_record {
  std::string name, state;
  double steps = NAN, rejected = NAN, staleness_mean = NAN, staleness_max = NAN, suspicion = NAN,
         test_accuracy = NAN;
  std::vector<logged_event> events; ///< In order of time.
};

inline constexpr std::array metric_names{"test_accuracy", "test_loss", "train_loss",
                                         "consensus_distance"};

struct run_files {
  std::string status = "no summary yet", error;
  double steps = NAN, seconds = NAN, bytes_up = NAN, bytes_down = NAN;
  double latest_seconds = 0;
  std::set<double> resumed_at; ///< The times to which the run went back.
  /// Both in the order of `metric_names`. Samples that a resumed run has undone are still there.
  std::array<double, metric_names.size()> finals{};
  std::array<std::vector<sample>, metric_names.size()> samples;
  std::vector<double> staleness_histogram;
  std::vector<actor_record> actors;            ///< By role and rank.
  std::map<std::string, std::string> settings; ///< By the key that `--set` takes.
  std::string settings_error;                  ///< Why cluster.toml cannot be read.
  size_t lines_skipped = 0;
};

/// Takes time and memory in proportion to the files. Throws as `report_page` does.
run_files read_run(const std::filesystem::path& folder);

} // namespace starling::reporting
