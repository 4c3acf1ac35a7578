#pragma once

#include <starling/actors/server/dispatcher.hpp>

namespace starling {

/// What the dispatchers for steps at the server have in common: a loop's brief and its scores, the
/// state that a newcomer's loop takes from another, and the step that workers take themselves.
class stepping_dispatcher : public dispatcher {
public:
  stepping_dispatcher(std::optional<int64_t> score_every, const references& to)
      : dispatcher(to), score_every_(score_every) {}

  void forget(member worker) override;
  void take(const loop_state_reply& message) override;
  using dispatcher::take;

protected:
  /// For a worker that has joined, or has restarted.
  void note_arrival(member worker);
  void hand_out_to_all();

  /// Whether a worker that has had no job must wait for another loop's state, which this asks for.
  bool must_wait_for_state(member worker);
  /// Whether any that has waited may now have a job, or needs another donor.
  bool take_news_for_newcomers();

  /// Nothing for a built-in model.
  std::optional<loop_brief> take_brief(member worker);
  /// Whether this worker is to evaluate the model that it is about to get.
  bool claims_score(member worker);

  /// Ends the round with an aggregate that its `holders` can step from.
  std::optional<update_record> apply_exchanged(const aggregate& merged);
  /// Leaves the values out of a job if its worker can make them from those of round `last`.
  void stage(model& next, member worker, int64_t last, bool has_last) const;

  /// Tells the host, the dealer and the other servers.
  void announce(const update_record& done);

private:
  /// The round that a worker's loop is in, if it has a state to give. Else 0.
  virtual int64_t round_of_donor(member worker) = 0;

  bool is_in_step(member worker) const override { return !newcomers_.contains(worker); }

  std::optional<int64_t> score_every_;
  int64_t scored_version_ = 0;
  std::set<member> newcomers_;            ///< They wait for another loop's state…
  std::map<member, loop_state> heritage_; ///< …which goes with their first model.
  bool has_new_state_ = false;
  int64_t staged_round_ = 0; ///< The last that the holders of its aggregate can step from.
  staged_step staged_;
};

} // namespace starling
