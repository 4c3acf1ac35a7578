#pragma once

#include <starling/actors/observer.hpp>

namespace starling {

/// Collects the results of a process's servers, and keeps the one that speaks for the run.
class server_results {
public:
  explicit server_results(int servers) : awaited_(servers) {}

  void add(server_result next) {
    --awaited_;
    if (!best_ || merit(next) > merit(*best_))
      best_ = std::move(next);
  }

  bool is_complete() const { return awaited_ == 0; }

  /// Whether one has seen the run to its end, so that the rest need not go on.
  bool has_finished() const {
    return best_ && !best_->is_spare && best_->end.status == run_status::finished;
  }

  server_result take() { return std::move(best_).value(); }

private:
  static std::tuple<bool, bool, bool, int64_t, bool, int> merit(const server_result& result) {
    return {result.is_known(), !result.is_spare,  result.end.status == run_status::finished,
            result.steps,      !result.is_backup, -result.server};
  }

  int awaited_;
  std::optional<server_result> best_;
};

} // namespace starling
