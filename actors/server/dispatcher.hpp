#pragma once

#include <starling/actors/protocol/model_delta.hpp>
#include <starling/actors/server/replication.hpp>
#include <starling/actors/server/worker_roster.hpp>

namespace starling {

/// A server's side of a step: models go out, pushes go through the pipeline, and each push gets
/// its verdict.
class dispatcher {
public:
  struct settings {
    /// If so, all servers train at the same time, and a worker may be ahead of this one.
    bool servers_may_lie = false;
    std::optional<int64_t> score_every; ///< For an application's model.
  };

  /// The references must outlive it.
  dispatcher(settings given, pipeline& training, replication& others, communicator& comm,
             const worker_roster& workers, checkpointer& checkpoints, observer& host);

  /// Forgets what a worker, or every worker, has been sent.
  void start_over(const view_change& change);
  void start_over();

  /// Takes the pushes that were held, and puts every live worker to work.
  void begin();

  /// Sends a worker the model, if it has a gradient to compute and has not been asked for it yet.
  void hand_out(member worker);

  /// The workers whose gradients the current round still wants.
  std::vector<member> awaited() const;

  void take(const push& message);
  /// Keeps a push, one for each worker, until its turn.
  void hold(const push& message);
  /// Counts a push that the link has repeated.
  void count_repeat(const push& message);
  void take(const pull& message);

  /// Lets the current round go on with fewer gradients than its quorum.
  void pass_deadline() { overdue_round_ = training_.round(); }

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

  std::optional<int64_t> turn_of(member worker) const;
  bool claims_score(member worker);
  bool is_over() const;
  bool is_ours(const push& message) const;
  bool is_early(const push& message) const;
  void judge(const push& message);
  void report(const push& message, outcome result);
  int attending() const;
  void update();
  bool fill_sample();
  void take_held();
  void hand_out_to_all();

  settings settings_;
  pipeline& training_;
  replication& replication_;
  communicator& comm_;
  const worker_roster& workers_;
  checkpointer& checkpoints_;
  observer& host_;
  std::map<member, offer> offers_;
  change_maker changes_;
  std::optional<sampler> sample_;
  quorum_collector<push> held_;
  int64_t open_round_ = 0; ///< The last round that its workers have been told of.
  bool may_take_held_ = false;
  int64_t overdue_round_ = 0;
  int64_t scored_version_ = 0;
};

} // namespace starling
