#pragma once

#include <starling/actors/worker/stream_model.hpp>
#include <starling/actors/worker/stream_schedule.hpp>

namespace starling {

/// The `contributor` of a streaming worker. It keeps the trainer at its local steps, and between
/// two of them merges the fragments that have come back and makes pushes of those that are due.
class streamer {
public:
  /// The references must outlive it.
  streamer(const worker_setup& setup, trainer& computer, const communicator& comm,
           const duration& now);

  /// The job has its values.
  void take(job work);
  void take(const fragment_call& call);
  void take(contribution result);
  void take_parting(const saved_loop& saved);

  /// Does all that is due. It starts once it has had a job for each fragment.
  void advance();
  bool has_started() const { return has_started_; }
  std::vector<push> take_pushes() { return std::exchange(pushes_, {}); }

  /// Asks a loop for its weights. Returns whether there is nothing more to wait for.
  bool part();

  /// Has the host save the worker's state, unless the weights are with a loop.
  void checkpoint();

private:
  void start();
  void recall(const saved_state& saved);
  void merge(size_t index);
  void blend(size_t index, float keep);
  void take_step(contribution& result);
  void send(size_t index, contribution change, duration took);
  gradient_filter::result filter(size_t index, tensor change, const step_settings& how,
                                 int64_t examples) const;
  void drop_own_values();
  tensor unconfirmed_positions() const;
  step_settings narrowed(const step_settings& how, size_t index) const;
  void assign(std::optional<stream_order> order);
  bool is_loops() const { return setup_.loop && setup_.loop->takes_steps; }
  extent place_of(size_t index) const { return stream_.fragments[index].place; }

  const worker_setup& setup_;
  const training_settings& run_ = setup_.streamed.value();
  const stream_settings& stream_ = run_.streaming.value();
  trainer& computer_;
  const communicator& comm_;
  const duration& now_;
  std::vector<gradient_filter> filters_;
  std::vector<stream_lane> lanes_;
  stream_schedule schedule_{run_, lanes_};
  std::optional<stream_model> model_;
  std::vector<fragment_merge> merges_; ///< For a loop's next assignment.
  std::optional<assignment> assigned_; ///< Until it is answered.
  uint64_t assignment_id_ = setup_.own.incarnation;
  duration clocked_at_{};
  time_spent time_;
  std::optional<loop_brief> brief_;
  std::vector<int64_t> positions_; ///< Used since the last push.
  std::vector<push> pushes_;
  int64_t server_clock_ = 0;
  int64_t checkpoints_ = 0;
  bool has_started_ = false;
  bool has_answered_ = false;
  bool has_overflowed_ = false; ///< Since the last push.
  bool has_parted_ = false;
};

} // namespace starling
