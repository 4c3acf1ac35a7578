#pragma once

#include <deque>

#include <starling/actors/server/replication.hpp>

namespace starling {

/// Primary and backups, against crashes. The primary of epoch e is server e mod n. It trains, and
/// copies its state to the others. Whoever raises the epoch to one of its own takes over, and all
/// follow the highest epoch.
///
/// No vote is taken, so a partition can leave two primaries. When they meet, the one that is
/// further on takes over again: a takeover never costs more than the steps that had been neither
/// copied nor saved where the backup can read them.
class failover : public replication {
public:
  explicit failover(server_core& core);

  void meet(int server) override;
  void hear(const packet& message) override;
  void answer(const pull& question) override;
  void overhear(const heartbeat& message) override;
  void tick() override;
  void review() override;
  void stepped() override { send_copies(); }

  std::optional<int64_t> leader_epoch() const override;
  bool is_ready() const override;
  bool is_settled() const override;

private:
  struct fellow {
    std::optional<int64_t> version;    ///< The newest that this incarnation is known to hold.
    std::optional<int64_t> unanswered; ///< The `seq` of a replica that may be on its way to it.
    int64_t ticks_unanswered = 0;
    bool is_current = false; ///< Its version was heard after this server's last changed.
  };

  member primary() const { return primary_of(core_.out.epoch(), core_.servers.size()); }
  bool leads() const { return primary() == core_.out.self(); }
  int64_t version() const { return core_.training.version(); }
  int64_t next_epoch_of(int server) const;

  void follow(int64_t epoch);
  void note_version(member server, int64_t version);
  void take_copy(const replica& copy);
  void adopt(const saved_state& state);
  void send_copies();
  std::optional<std::string> weakness() const;

  bool is_best_placed() const;
  std::optional<std::string> reason_to_take_over(bool has_started) const;
  void read_newer_checkpoint();
  bool awaits_last_checkpoint() const;

  std::vector<fellow> fellows_;
  std::set<int> unserved_;               ///< Workers that do not hear the primary.
  std::deque<int64_t> primary_versions_; ///< At each tick of the last timeout, the oldest first.
  std::optional<int64_t> looked_at_age_; ///< When it last looked for a newer checkpoint.
  int64_t ticks_of_weakness_ = 0;
  bool has_warned_ = false;
  quorum_collector<std::monostate> epochs_of_workers_;
  int64_t replicas_sent_ = 0;
  int64_t ticks_without_primary_ = 0;
  int64_t ticks_since_last_step_ = 0;
};

} // namespace starling
