#pragma once

#include <set>
#include <vector>

#include <starling/actors/admission/rule.hpp>
#include <starling/actors/admission/statistics.hpp>
#include <starling/actors/aggregation.hpp>
#include <starling/actors/messages.hpp>

namespace starling {

/// What a server has seen of one worker.
struct worker_record {
  int64_t last_seq = 0;
  outcome last_outcome = outcome::accepted;
  int64_t applied = 0; ///< Gradients that went into an update.
  std::map<outcome, int64_t> rejected;
  staleness_statistics staleness;
  /// The last push that was applied, if pushes are the worker's momentum. That is all the state
  /// that a worker has, so a checkpoint needs no part from it, and a replacement can carry on.
  tensor momentum;
  bool is_written_off = false; ///< Push `last_seq` has been refused before its arrival.
};

/// One update of the model.
struct update_record {
  int server = 0;
  int64_t step = 0;     ///< The version that it made.
  int64_t examples = 0; ///< In all updates so far.
  double loss = 0;      ///< The mean that its workers reported.
  double lr = 0;
};

/// A server's model and all that changes it: validate, admit, aggregate, optimize. It has no clock
/// and sends nothing. A push that is not accepted leaves the model, the rule and the optimizer as
/// they were.
class pipeline {
public:
  /// So many rounds in a row without one finite gradient mean that the run has diverged.
  static constexpr int lost_rounds_max = 10;

  struct settings {
    rule_factory make_rule;
    config::optimizer_table optimizer;
    int workers = 1;
    int64_t steps = 1;
    bool workers_have_momentum = false;
  };

  /// The parameters, and with them all state and arithmetic, stay on the device where they start.
  pipeline(settings given, weights start);

  /// Judges a push from a worker of the run, and keeps its gradient if it is accepted.
  outcome judge(const push& message, int live_workers);

  /// Counts a push that was refused before it got here.
  void count_rejection(int worker, outcome reason);

  /// Applies the kept gradients, if they are enough for so many workers. Without rounds nobody is
  /// kept waiting, so only a newly accepted push can bring that about.
  std::optional<update_record> advance(int live_workers);

  /// The `seq` that this worker's next push must have, unless it has pushed that one already.
  int64_t seq_due(int worker) const;

  /// Makes whatever a lost worker was computing count as stale, should it come back.
  void write_off(int worker);

  saved_state save() const;
  /// Replaces all state. Throws `std::runtime_error` if the state is not of this model.
  void restore(const saved_state& in);

  /// Why training cannot go on, if so. The model is then the last finite one.
  const std::optional<std::string>& divergence() const { return divergence_; }

  const weights& model() const { return model_; }
  int64_t version() const { return version_; }
  int64_t examples() const { return examples_; }
  bool is_complete() const { return version_ >= settings_.steps; }
  const admission_rule& rule() const { return *rule_; }
  const std::vector<worker_record>& records() const { return records_; }

private:
  outcome examine(const push& message, int live_workers);
  bool has_place_in_round(int worker) const;
  void lose_round();
  std::optional<update_record> apply_rows();

  settings settings_;
  std::unique_ptr<admission_rule> rule_;
  std::unique_ptr<optimizer> optimizer_;
  std::vector<kernels::segment> segments_;
  weights model_;
  int64_t version_ = 0;
  int64_t round_ = 1; ///< Runs ahead of the version when rounds are lost, so the batch changes.
  int64_t examples_ = 0;
  std::vector<worker_record> records_;
  std::vector<admitted_row> rows_;
  std::set<int> placed_;     ///< Workers with a row, under a rule that runs in rounds.
  std::set<int> non_finite_; ///< Workers whose gradient for this round was not finite.
  bool has_new_row_ = false;
  int lost_rounds_ = 0;
  std::optional<std::string> divergence_;
};

} // namespace starling
