#pragma once

#include <starling/actors/server/election.hpp>
#include <starling/actors/server/replication.hpp>
#include <starling/actors/server/server.hpp>
#include <starling/actors/server/worker_roster.hpp>

namespace starling {

/// A primary and its backups, against crashes. The primary of epoch e is server e mod n. It trains,
/// and copies its state to the others. A backup takes over by raising the epoch to one of its own,
/// and everyone follows the highest epoch.
///
/// Only a server that wins the `election` takes over, and the primary acts only while it holds the
/// lease. A takeover costs the steps that had been neither copied nor saved where the backup can
/// read them, unless a replica has them.
class failover : public replication {
public:
  struct settings {
    checkpoint_reader newer_checkpoint;
    std::shared_ptr<admission_desk> desk;
    bool waits_for_workers = false; ///< As in `server_setup`.
  };

  /// The references must outlive it.
  failover(pipeline& training, communicator& comm, const worker_roster& workers,
           checkpointer& checkpoints, const registrar& admitted, observer& host,
           const duration& now, settings given)
      : replication(training, comm),
        workers_(workers),
        checkpoints_(checkpoints),
        host_(host),
        settings_(std::move(given)),
        election_(comm, admitted, settings_.desk, training.given().workers, now) {}

  void meet(const view_change& change) override { servers_[change.who] = {}; }
  void hear(const packet& message) override;
  void tick() override;
  void review() override;
  void forget(member worker) override;
  void retire() override;
  heartbeat signed_for(member to, heartbeat message) const override;
  std::optional<update_record> advance(attendance present) override;
  void stepped() override { send_copies(); }

  std::optional<int64_t> leader_epoch() const override;
  bool is_ready() const override;
  bool is_settled() const override;

  bool has_lease() const override { return election_.has_lease(); }

  bool would_outlive(const std::function<bool(member)>& has_step) const override {
    return election_.is_in_every_quorum(has_step);
  }

  std::string missing_votes() const override { return election_.missing(); }

  std::vector<int> successors() const override { return election_.successors(); }

private:
  /// A term and a version. The steps of a later primary count for more than any of an earlier one.
  using standing = std::pair<int64_t, int64_t>;

  struct other_server {
    std::optional<standing> held; ///< The newest that this incarnation is known to hold.
    int64_t sent_version = 0;     ///< Of the last copy to it in this epoch.
    int64_t ticks_sending = 0;
    bool is_current = false; ///< Its version was heard after this server's last changed.

    int64_t version() const { return held ? held->second : 0; }
  };

  other_server known(member server) const;
  member primary() const { return comm_.members().primary(); }
  bool leads() const { return primary() == comm_.self(); }
  int64_t version() const { return training_.version(); }
  standing own_standing() const { return {checkpoints_.term(), version()}; }

  void send_heartbeat(member to);
  bool is_behind_any() const;
  void take_over(const std::string& reason);
  int64_t next_epoch_of(member server) const;

  void hear_worker(const heartbeat& message);
  void follow(int64_t epoch);
  void note_standing(member server, standing theirs);
  void take(const backup_copy& copy);
  void adopt(const saved_state& state);
  void send_copies();
  std::optional<std::string> weakness() const;
  bool has_missed_primary_for(duration limit) const;
  bool is_best_placed() const;
  std::optional<std::string> reason_to_take_over(bool has_started) const;
  void read_newer_checkpoint();
  bool awaits_last_checkpoint() const;

  const worker_roster& workers_;
  checkpointer& checkpoints_;
  observer& host_;
  settings settings_;
  election election_;
  std::map<member, other_server> servers_;
  std::set<member> unserved_;            ///< Workers that do not hear the primary.
  std::deque<int64_t> primary_versions_; ///< At each tick of the last timeout, the oldest first.
  std::optional<int64_t> looked_at_age_; ///< When this server last looked for a newer checkpoint.
  int64_t ticks_of_weakness_ = 0;
  bool has_warned_ = false;
  bool has_told_of_votes_ = false;
  quorum_collector<std::monostate> epochs_of_workers_;
  int64_t followed_at_age_ = 0; ///< When the epoch last changed.
  int64_t ticks_since_last_step_ = 0;
  int64_t idle_ticks_since_last_step_ = 0;
};

} // namespace starling
