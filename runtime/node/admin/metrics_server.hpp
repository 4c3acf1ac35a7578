#pragma once

#include <thread>

#include <starling/runtime/node/admin/status_board.hpp>
#include <starling/runtime/node/plan/plan.hpp>
#include <starling/runtime/system/file_descriptor.hpp>

namespace starling {

/// Answers GET /metrics and /healthz, on a thread of its own.
class metrics_server {
public:
  /// `board` must outlive it.
  metrics_server(std::vector<file_descriptor> listeners, const status_board& board);

private:
  std::jthread thread_;
};

/// Listens on [metrics] `listen`, which the file must have, or throws `std::runtime_error`.
std::vector<file_descriptor> open_metrics_port(const plan& run);

/// Null unless the file has [metrics] `listen`. A port that cannot be had is only a warning if
/// `others_may_serve` on it; else it throws `std::runtime_error`.
std::unique_ptr<metrics_server> serve_metrics(const plan& run, const status_board& board,
                                              bool others_may_serve);

} // namespace starling
