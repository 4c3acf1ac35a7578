#pragma once

#include <ranges>
#include <set>
#include <vector>

#include <starling/actors/algorithms/aggregation/quorum_collector.hpp>
#include <starling/actors/algorithms/codecs/aggregate_codec.hpp>
#include <starling/actors/algorithms/training_settings.hpp>
#include <starling/actors/protocol/records.hpp>

namespace starling {

/// Who an update may wait for.
struct attendance {
  int live_workers = 0;
  bool is_overdue = false; ///< The rule's deadline has passed.
};

/// A server's model and all that changes it: decode, admit, aggregate, optimize. It has no clock
/// and sends nothing. A push that is not accepted leaves the model, the rule and the optimizer as
/// they were.
///
/// Under streaming, each round is for one fragment of the model, which has stages of its own. The
/// round of the last one makes a step.
class pipeline {
public:
  /// So many rounds in a row that are lost to non-finite gradients mean that the run has diverged.
  /// A GradScaler halves its scale in each, and may have to do so dozens of times at the start.
  static constexpr int lost_rounds_max = 64;
  /// In one push. It keeps the run's count of examples from overflowing.
  static constexpr int64_t examples_max = int64_t{1} << 31U;

  /// The parameters, and with them all state and arithmetic, stay on the device where they start.
  pipeline(training_settings given, weights start);

  /// Judges a push from a worker of the run, and keeps its gradient if it is accepted. One that
  /// is idle, or `is_void`, only takes its worker's seat.
  outcome judge(const push& message, int live_workers, bool is_void = false);

  /// Begins the record of a worker that has joined an open run, unless it has one.
  void enrol(int worker) { records_.try_emplace(worker); }

  /// Whether a gradient of this worker waits for an update.
  bool has_row_of(int worker) const {
    return std::ranges::count(rows_.all(), worker, &admitted_row::worker) > 0;
  }

  /// Whether its seat in this round holds a gradient.
  bool has_gradient_of(int worker) const { return seated_gradients_.contains(worker); }

  /// Leaves the worker its seat in this round, but empty.
  void withdraw(int worker);

  /// Has the pushes of the open round count as never made, so that they are asked for again.
  void recall_round();

  /// Keeps only its counts, among those of the `forgotten`.
  void forget(int worker);

  /// Adds the times that a push reports to its worker's record.
  void note_time(const push& message);

  /// Counts a push that was refused before it got here.
  void count_rejection(int worker, outcome reason);

  /// Whether the next update has all that it will take from this worker.
  bool is_seated(int worker) const { return rule_->seats_each_once() && rows_.round_of(worker); }

  /// The aggregate of the kept gradients, if they are enough. Unless workers have seats nobody is
  /// kept waiting, so only a new push can bring that about. `apply` must come before the next push.
  std::optional<aggregate> gather(attendance present);

  // These three are for a rule that runs elsewhere.
  std::vector<admitted_row> rows_by_rank() const;
  /// Whether the last `gather` has gone on with fewer gradients.
  bool is_short_of_quorum() const { return is_short_of_quorum_; }
  void suspect(std::span<const admitted_row> rows, std::span<const double> oddness,
               bool is_overdue);

  /// The rate that `apply` would use.
  double lr_for(const aggregate& result) const;

  /// Ends the round: with a step, unless the aggregate is empty or the step overflows.
  std::optional<update_record> apply(const aggregate& result);

  std::optional<update_record> advance(int live_workers, bool is_overdue = false) {
    const auto result = gather({.live_workers = live_workers, .is_overdue = is_overdue});
    return result ? apply(*result) : std::nullopt;
  }

  /// Ends the round without a step, and through no fault of its gradients.
  void give_up_round();

  /// Takes the model that other servers agree on, as of this version or a later one.
  void adopt(weights agreed, int64_t version, int64_t examples);

  /// In place of the schedule, from the next update on. It has no effect on a carried optimizer.
  void fix_learning_rate(double lr) { fixed_lr_ = lr; }

  /// Makes the last step so far the last of the run.
  void end_here();

  /// The `seq` that this worker's next push must have, unless it has pushed that one already.
  int64_t seq_due(int worker) const;

  /// Makes whatever a lost worker was computing count as stale, should it come back.
  void write_off(int worker);

  // -- For streaming ------------------------------------------------------------------------------

  /// What that fragment is now. Only the last has buffers.
  const weights& fragment(size_t index) const { return stages_.at(index).model; }
  const compression& codecs(size_t index) const { return stages_.at(index).codecs; }

  /// The most local steps that a worker had taken at any merge.
  int64_t clock() const {
    return std::ranges::max(stages_ | std::views::transform(&stages::clock));
  }
  /// For the open round.
  void note_clock(int64_t local_steps) { open().clock = std::max(open().clock, local_steps); }

  // -- For steps at the replicas. The model and the version are those of the last state kept. -----

  /// Ends the round, and returns the encoded aggregate with its buffers. Empty if it is lost.
  weights commit(const aggregate& result);

  /// Takes a replica's weights as the model.
  void keep(weights values, int64_t step, int64_t examples);

  /// The step that the run has reached.
  int64_t progress() const { return std::max(version_, progress_); }
  void note_progress(int64_t step) { progress_ = step; }

  /// Gives up the open round, and all steps since the model's.
  void go_back();
  void unseat(int worker) {
    rows_.forget(worker);
    seated_gradients_.erase(worker);
  }
  bool has_gradients() const { return std::ranges::any_of(rows_.all(), &admitted_row::is_finite); }

  /// In all updates so far.
  int64_t gradients() const { return gradients_; }

  /// Of the tensors that gradients have beyond the model's.
  const std::vector<int64_t>& added_sizes() const { return added_sizes_; }
  /// Drops the gradients that wait. Returns false, and does nothing, if the model has not so many
  /// frozen values.
  bool reshape(const std::vector<int64_t>& added_sizes);

  void diverge(std::string_view how);

  // -- State --------------------------------------------------------------------------------------

  saved_state save() const;
  saved_state save_optimizer(size_t fragment = 0) const;
  /// Replaces all state. Throws `std::runtime_error` if the new one is not of this model.
  void restore(const saved_state& in);

  /// Why training cannot go on, if so. The model is then the last finite one.
  const std::optional<std::string>& divergence() const { return divergence_; }

  /// Under streaming, as of the last step.
  const weights& model() const { return stages_.size() == 1 ? open().model : joined_; }
  int64_t version() const { return version_; }
  int64_t round() const { return round_; }
  int64_t examples() const { return examples_; }
  int64_t steps() const { return settings_.steps; }
  bool is_complete() const { return version_ >= settings_.steps; }
  bool asks_all_each_round() const {
    const int workers = settings_.is_open ? config::workers_max : settings_.workers;
    return rule_->runs_in_rounds() && !settings_.sample &&
           rule_->gradients_per_update(workers) == workers;
  }
  const admission_rule& rule() const { return *rule_; }
  const training_settings& given() const { return settings_; }
  const compression& codecs() const { return open().codecs; }
  /// Those of an aggregate.
  flat_sizes gradient_sizes() const;
  const robust_aggregation& aggregation() const { return open().aggregation; }
  const std::map<int, worker_record>& records() const { return records_; }

  const worker_record& forgotten() const { return forgotten_; }

private:
  /// What there is once for the model or, under streaming, for each fragment.
  struct stages {
    training_settings settings; ///< With any tensors that have been added.
    robust_aggregation aggregation;
    compression codecs;
    std::unique_ptr<optimizer> stepper;
    weights model;
    int64_t clock = 0;
  };

  size_t open_index() const { return static_cast<size_t>(round_ - 1) % stages_.size(); }
  stages& open() { return stages_[open_index()]; }
  const stages& open() const { return stages_[open_index()]; }
  stages make_stages(training_settings own, size_t size) const;
  void set_model(weights whole);
  weights join_fragments() const;
  bool has_taken_all_local_steps() const;
  bool is_last_of_step() const;
  std::string prefix_of(size_t fragment) const;
  int64_t staleness_of(const push& message) const;
  outcome seat_idle(const push& message, bool is_void);
  void assign_integers(const tensor& triples);
  decoded direction_of(const aggregate& result);
  outcome examine(const push& message, decoded values, step_settings how, int live_workers);
  void seat(admitted_row row);
  void note_non_finite(int worker);
  bool is_ready(attendance present);
  std::optional<update_record> step(const aggregate& result);
  void credit(const admitted_row& row, bool ends_step = true);
  std::string why_round_is_lost() const;
  double scheduled_lr() const;
  std::optional<int64_t> likely_last_step() const;
  void estimate_steps(int64_t gradients_in_step);
  void begin_round(int64_t round);

  training_settings settings_;
  std::unique_ptr<admission_rule> rule_;
  std::vector<stages> stages_;
  weights joined_; ///< If there are several.
  std::vector<int64_t> added_sizes_;
  size_t trained_size_ = 0;
  aggregate_encoder encoder_;
  int64_t progress_ = 0;
  int64_t version_ = 0;
  int64_t round_ = 1; ///< Runs ahead of the version when rounds are lost, so the batch changes.
  int64_t examples_ = 0;
  std::optional<double> fixed_lr_;
  int64_t gradients_ = 0;
  std::map<int, worker_record> records_;
  worker_record forgotten_;
  quorum_collector<admitted_row> rows_;
  std::set<int> seated_gradients_;
  std::set<int> non_finite_; ///< Without seats: workers whose gradient this round was not finite.
  bool has_new_row_ = false;
  bool are_examples_steps_ = false; ///< The rows weigh by local steps, for want of examples.
  bool is_short_of_quorum_ = false;
  int lost_rounds_ = 0;
  std::optional<std::string> divergence_;
};

} // namespace starling
