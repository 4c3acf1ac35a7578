#pragma once

#include <starling/actors/protocol/model_delta.hpp>
#include <starling/actors/server/replication.hpp>

namespace starling {

/// A server's side of the training protocol: models go out, pushes go through the pipeline, and
/// each gets its verdict.
class dispatcher {
public:
  dispatcher(server_core& core, replication& others);

  /// Forgets what a worker, or every worker, has been sent.
  void start_over(int worker) { offers_.at(worker) = {}; }
  void start_over();

  /// Takes the pushes that were held, and puts every live worker to work.
  void begin();

  /// Sends a worker the model, if it has a gradient to compute and has not been asked for it yet.
  void hand_out(int worker);

  /// Whether the current round wants a gradient of this worker's.
  bool is_asked(int worker) const { return turn_of(worker).has_value(); }

  void take(const push& message);
  /// Keeps a push, one for each worker, until its turn.
  void hold(const push& message);
  void answer(const pull& message);

  /// Makes whatever a worker that has gone was computing count as stale.
  void write_off(int worker);

  /// Lets the current round go on with fewer gradients than its quorum.
  void pass_deadline() { overdue_round_ = core_.training.round(); }

  /// Makes any update that is due.
  void advance();

private:
  /// What a worker has been sent.
  struct offer {
    int64_t first_seq = std::numeric_limits<int64_t>::max(); ///< Since it last joined or asked.
    int64_t seq = 0;
    bool lacks_momentum = true; ///< Until a push shows that a model has reached it.
    copy_tracker copy;
  };

  std::optional<int64_t> turn_of(int worker) const;
  bool claims_score(int worker);
  bool is_over() const;
  bool is_ours(const push& message) const;
  bool is_early(const push& message) const;
  void judge(const push& message);
  int attending() const;
  void update();
  bool fill_sample();
  void take_held();
  void hand_out_to_all();
  void repeat_last_verdict(int worker);
  void send_verdict(int worker, int64_t seq, outcome result);

  server_core& core_;
  replication& others_;
  std::vector<offer> offers_;
  change_maker changes_;
  std::optional<sampler> sample_;
  quorum_collector<push> held_;
  int64_t open_round_ = 0; ///< The last that its workers have been told of.
  bool may_take_held_ = false;
  int64_t overdue_round_ = 0;
  int64_t scored_version_ = 0;
};

} // namespace starling
