#pragma once

#include <cmath>
#include <string>
#include <vector>

#include <starling/actors/protocol/envelope.hpp>
#include <starling/kernels/weights.hpp>

// The messages that only an application's own model needs: its first weights, which no server can
// make up, its final weights, which the application wants back, and what its loop has measured.

namespace starling {

/// Asks for the first or the final weights.
struct state_request {
  static constexpr message_type type{"state_request", delivery::newest};

  envelope head;
  bool is_final = false;

  int lane() const { return is_final ? 1 : 0; }
};

struct state_reply {
  static constexpr message_type type{"state_reply", delivery::newest};

  envelope head;
  bool is_final = false;
  int64_t step = 0;
  bool wants_score = false;
  weights values;

  int lane() const { return is_final ? 1 : 0; }
};

struct metric {
  static constexpr size_t name_bytes_max = 100;

  std::string name;
  double value = NAN;
};

/// What an application has logged, or its score of the shared model.
struct metrics_record {
  static constexpr size_t metrics_max = 100;

  int64_t step = 0;
  bool is_score = false;
  std::vector<metric> metrics;
};

/// Worker to server: a record for metrics.jsonl. It is not sent again if it is lost.
struct user_metrics {
  static constexpr message_type type{"user_metrics", delivery::urgent};
  /// So many of a worker's records can wait for a link before one replaces another.
  static constexpr int64_t waiting_max = 1024;

  envelope head;
  int64_t serial = 0;
  metrics_record content;

  int64_t lane() const { return serial % waiting_max; }
};

} // namespace starling
