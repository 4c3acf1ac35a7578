#pragma once

#include <starling/actors/protocol/communicator.hpp>

namespace starling {

/// Fetches the state of the workers' loops from some of them, the donors, and keeps the newest.
class state_keeper {
public:
  /// A state is kept once it has come from so many `votes`, bit for bit. The communicator must
  /// outlive the keeper.
  state_keeper(communicator& comm, int votes) : comm_(comm), votes_(votes) {}

  int votes() const { return votes_; }
  const loop_state& kept() const { return kept_; }
  void keep(loop_state state);

  /// Asks for the state in this round, unless an earlier request may yet bring one. If one vote is
  /// enough, only the first of the `donors` is asked.
  void fetch(int64_t round, const std::vector<member>& donors);

  /// The round of the request that is open.
  std::optional<int64_t> awaited_round() const { return awaited_round_; }

  /// Counts a donor's state as a vote, and returns whether that was the last one needed.
  bool take(member donor, loop_state state);

  /// In how many rounds, since a state was last kept, so many donors have answered without
  /// agreeing that even the honest ones must differ.
  int splits() const { return splits_; }

  /// Keeps a state without its objects, if the rest of it has the votes. Returns whether it has.
  bool settle_for_model();

  /// The donor's answer is of no use, or will not come.
  void give_up_on(member donor) { asked_.erase(donor); }

  void forget(member donor) { offered_.erase(donor); }

  /// Saves all but the weights, which the pipeline has.
  void save(saved_state& out) const;
  void restore(const saved_state& in);

private:
  communicator& comm_;
  int votes_;
  int splits_ = 0;
  loop_state kept_;
  std::optional<int64_t> awaited_round_;
  std::set<member> asked_;               ///< They have yet to answer.
  std::map<member, loop_state> offered_; ///< Those that are equal share their memory.
};

} // namespace starling
