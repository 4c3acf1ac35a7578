#pragma once

#include <string>
#include <vector>

#include <starling/actors/protocol/envelope.hpp>
#include <starling/kernels/weights.hpp>

// What only a run of an application's own model needs: its first values, which no server can make
// up, its last, which the application wants back, and what its loop has measured.

namespace starling {

/// Asks for the first or the final model.
struct state_request {
  envelope head;
  bool is_final = false;
  int64_t seen = 0; ///< The serial number in the last answer.
};

/// The answer. Without values it travels behind the last parcel that had them, and so shows that
/// that one is lost.
struct state_reply {
  envelope head;
  bool is_final = false;
  int64_t serial = 0;
  int64_t step = 0;
  bool wants_score = false;
  weights values;
};

struct metric {
  static constexpr size_t name_bytes_max = 100;

  std::string name;
  exact_double value;
};

/// What an application has logged, or its score of the shared model.
struct metrics_record {
  static constexpr size_t metrics_max = 100;

  int64_t step = 0;
  bool is_score = false;
  std::vector<metric> metrics;
};

/// Worker to server: a note for the metrics. It is not sent again if it is lost.
struct user_metrics {
  envelope head;
  int64_t number = 0;
  metrics_record content;
};

} // namespace starling
