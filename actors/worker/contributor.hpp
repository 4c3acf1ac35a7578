#pragma once

#include <starling/actors/algorithms/optimizers/local_steps.hpp>
#include <starling/actors/worker/ledger.hpp>
#include <starling/actors/worker/server_session.hpp>

namespace starling {

/// Turns a job into a push: it gives the trainer its batches, filters the result, and keeps the
/// worker's state in step with the server's.
class contributor {
public:
  /// The references must outlive it.
  contributor(const worker_setup& setup, trainer& computer);

  /// Drops any job that is under way.
  void begin(job work, uint64_t bytes_sent);

  /// Returns the push, without its numbers, once the job is done.
  std::optional<push> take(contribution result, uint64_t bytes_sent);

  /// Has the host save the worker's state, if it keeps any and that has changed.
  void checkpoint();

private:
  void catch_up(const job& work);
  void recall(const job& work);
  void assign(weights values, uint64_t bytes_sent);

  const worker_setup& setup_;
  trainer& computer_;
  gradient_filter filter_;
  ledger ledger_;
  bool is_saved_ = true;
  std::optional<local_steps> steps_;
  tensor parameters_; ///< Of the job, while the filter needs them.
  int64_t seq_ = 0;   ///< These three are of the last job.
  int64_t version_ = 0;
  int64_t turn_ = 0;
  uint64_t assignment_id_;
  int64_t checkpoints_ = 0;
};

} // namespace starling
