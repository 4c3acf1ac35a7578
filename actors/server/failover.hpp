#pragma once

#include <starling/actors/server/replication.hpp>
#include <starling/actors/server/server.hpp>
#include <starling/actors/server/worker_roster.hpp>

namespace starling {

/// A primary and its backups, against crashes. The primary of epoch e is server e mod n. It trains,
/// and copies its state to the others. A backup takes over by raising the epoch to one of its own,
/// and everyone follows the highest epoch.
///
/// No vote is taken, so a partition can leave two primaries. When they meet, the one that is
/// further on takes over again. So a takeover never costs more than the steps that had been neither
/// copied nor saved where the backup can read them.
class failover : public replication {
public:
  /// The references must outlive it.
  failover(pipeline& training, communicator& comm, const worker_roster& workers,
           checkpointer& checkpoints, observer& host, checkpoint_reader newer_checkpoint)
      : replication(training, comm),
        workers_(workers),
        checkpoints_(checkpoints),
        host_(host),
        newer_checkpoint_(std::move(newer_checkpoint)) {}

  void meet(const view_change& change) override { servers_[change.who] = {}; }
  void hear(const packet& message) override;
  void tick() override;
  void review() override;
  void stepped() override { send_copies(); }

  std::optional<int64_t> leader_epoch() const override;
  bool is_ready() const override;
  bool is_settled() const override;

private:
  struct other_server {
    std::optional<int64_t> version; ///< The newest that this incarnation is known to hold.
    int64_t sent_version = 0;       ///< Of the last copy to it in this epoch.
    int64_t ticks_sending = 0;
    bool is_current = false; ///< Its version was heard after this server's last changed.
  };

  other_server known(member server) const;
  member primary() const { return comm_.members().primary(); }
  bool leads() const { return primary() == comm_.self(); }
  int64_t version() const { return training_.version(); }
  int64_t next_epoch_of(member server) const;

  void hear_worker(const heartbeat& message);
  void follow(int64_t epoch);
  void note_version(member server, int64_t version);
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
  checkpoint_reader newer_checkpoint_;
  std::map<member, other_server> servers_;
  std::set<member> unserved_;            ///< Workers that do not hear the primary.
  std::deque<int64_t> primary_versions_; ///< At each tick of the last timeout, the oldest first.
  std::optional<int64_t> looked_at_age_; ///< When this server last looked for a newer checkpoint.
  int64_t ticks_of_weakness_ = 0;
  bool has_warned_ = false;
  quorum_collector<std::monostate> epochs_of_workers_;
  int64_t followed_at_age_ = 0; ///< When the epoch last changed.
  int64_t ticks_since_last_step_ = 0;
  int64_t idle_ticks_since_last_step_ = 0;
};

} // namespace starling
