#pragma once

#include <starling/actors/observer.hpp>

namespace starling {

/// Collects the results of a process's servers, and keeps the one that speaks for the run.
class server_results {
public:
  /// Those that are planned to lie cannot see their own drift, and so come last.
  explicit server_results(int servers, std::set<member> liars = {})
      : awaited_(servers), liars_(std::move(liars)) {}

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
  std::tuple<bool, bool, bool, int64_t, bool, int> merit(const server_result& result) const {
    return {result.is_known(),
            !result.is_spare,
            result.end.status == run_status::finished,
            result.steps,
            !result.is_backup && !liars_.contains(member::server(result.server)),
            -result.server};
  }

  int awaited_;
  std::set<member> liars_;
  std::optional<server_result> best_;
};

} // namespace starling
