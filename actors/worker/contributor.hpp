#pragma once

#include <starling/actors/algorithms/optimizers/local_steps.hpp>
#include <starling/actors/worker/bucket_filter.hpp>
#include <starling/actors/worker/ledger.hpp>
#include <starling/actors/worker/server_session.hpp>
#include <starling/actors/worker/share_sum.hpp>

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

  /// The payload that `take` will have for this part of the gradient, if that can be known yet.
  std::optional<tensor> take_early(const early_bucket& bucket, extent part);

  /// Of a gradient.
  size_t trained_size() const { return trained_size_; }

  /// For an answer that is no longer wanted.
  void drop(const contribution& result) { is_busy_ &= result.id != assignment_id_; }

  /// Whether a loop has saved this state since it was last given another, or a new server.
  bool is_current(const saved_loop& saved) const {
    return saved.id - first_id_ <= assignment_id_ - first_id_;
  }

  /// Whether the trainer has an assignment that it has not answered.
  bool is_busy() const { return is_busy_; }

  /// That of the last job's brief.
  const tensor& place() const { return place_; }

  /// Has the host save the worker's state, if it keeps any and that has changed.
  void checkpoint();

private:
  void catch_up(const job& work);
  void recall(const job& work);
  void assign(weights values, uint64_t bytes_sent, std::optional<loop_brief> brief = {});
  bool accumulate(contribution& result, uint64_t bytes_sent);
  void reshape(const std::vector<int64_t>& added_sizes);
  tensor aggregate_in(const tensor& payload) const;

  const worker_setup& setup_;
  trainer& computer_;
  gradient_filter filter_;
  bucket_filter buckets_;
  ledger ledger_;
  bool is_saved_ = true;
  bool is_busy_ = false;
  std::optional<local_steps> steps_;
  std::optional<share_sum> share_;
  tensor place_;
  tensor parameters_; ///< Of the job, while the filter needs them.
  int64_t seq_ = 0;   ///< These three are of the last job.
  int64_t version_ = 0;
  int64_t turn_ = 0;
  std::vector<int64_t> added_sizes_; ///< As in the last push.
  size_t trained_size_;
  uint64_t assignment_id_;
  uint64_t first_id_;
  int64_t checkpoints_ = 0;
};

} // namespace starling
