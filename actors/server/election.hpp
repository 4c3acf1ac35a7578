#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string>

#include <starling/actors/protocol/registrar.hpp>
#include <starling/actors/protocol/voter.hpp>

namespace starling {

/// Keeps two servers from acting as the primary at the same time.
///
/// A server acts only while it holds a lease: within the last `timeout`, a quorum has promised to
/// back no other for that long. A quorum is all servers of the electorate, or one of them with
/// most of its workers. Any two quorums share a voter, so no two servers hold a lease together.
///
/// The holder keeps the electorate up to date (dynamic voting: Jajodia and Mutchler, 1990), so a
/// run can lose its machines one by one. As in Raft's joint consensus, it needs quorums in both the
/// old and the new until both know of the change.
class election {
public:
  using voter_test = std::function<bool(member)>;

  /// So a large run seldom has to change its electorate.
  static constexpr size_t voting_workers_max = 7;

  /// The `listed` workers have the first votes. The references must outlive it.
  election(communicator& comm, const registrar& admitted, std::shared_ptr<admission_desk> desk,
           int listed, const duration& now);

  void hear(const packet& message);
  void tick();

  /// Says whether this server wants the lease, and does whatever has become due. A worker gets a
  /// vote once it `is_in_step`.
  void review(bool is_standing, const voter_test& is_in_step = {});

  /// Gives up the lease for good, so that the others need not wait for this server's vote.
  void retire();

  bool is_standing() const { return is_standing_; }

  bool has_lease() const;

  /// Whether no other server can win without the vote of this one or of one of these workers.
  bool is_in_every_quorum(const voter_test& is_one) const;

  /// Rises with each server that gains the lease.
  int64_t term() const { return term_; }

  void note_term(int64_t term) { highest_term_ = std::max(highest_term_, term); }

  /// The servers that could gain the lease without any other server.
  std::vector<int> successors() const;

  /// Adds this server's candidacy and its vote.
  heartbeat signed_for(member to, heartbeat message) const;

  /// Those who should have a heartbeat before the next tick.
  std::vector<member> take_audience();

  /// What a server without the lease waits for, as a phrase.
  std::string missing() const;

private:
  struct backing {
    vote content;
    duration lasts_until{};
  };

  void hear_candidate(const envelope& head, const candidacy& theirs);
  void hear_vote(member from, const vote& theirs);
  candidacy own_candidacy() const;
  bool is_backed_by(member who) const;
  bool is_quorum(const electorate& voters, const voter_test& agrees) const;
  bool is_quorum(const voter_test& agrees) const;
  bool has_roll(member who) const;
  electorate wanted_electorate(const voter_test& is_in_step) const;
  void update_roll(const voter_test& is_in_step);
  void write(voter_roll next);

  communicator& comm_;
  const registrar& admitted_;
  std::shared_ptr<admission_desk> desk_;
  const duration& now_;
  voter voter_{comm_.timing(), false};
  voter_roll roll_;
  roll_stamp published_; ///< Workers hear of a roll only once its servers have it.
  std::map<member, backing> votes_;
  bool is_standing_ = false;
  duration standing_since_{};
  bool is_elected_ = false;
  int64_t term_ = 0;
  int64_t highest_term_ = 0;
  std::set<member> audience_;
  bool has_news_ = false; ///< For all voters.
};

} // namespace starling
