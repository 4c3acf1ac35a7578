#pragma once

#include <starling/actors/server/checkpointer.hpp>

namespace starling {

/// What a server does about the other servers. This class is the case that there are none.
class replication {
public:
  /// The references must outlive it.
  replication(pipeline& training, communicator& comm) : training_(training), comm_(comm) {}
  virtual ~replication() = default;

  /// Another server has started, restarted or come back.
  virtual void meet(const view_change& /*change*/) {}
  /// Takes a message from a server, or a heartbeat from a worker.
  virtual void hear(const packet& /*message*/) {}
  virtual void tick() {}

  /// Frees all that is kept about a worker.
  virtual void forget(member /*worker*/) {}

  /// This server is about to leave the run to the others.
  virtual void retire() {}

  /// Completes a heartbeat of this server.
  virtual heartbeat signed_for(member /*to*/, heartbeat message) const { return message; }
  /// Acts on whatever the last message has made due.
  virtual void review() {}

  /// Takes the next step as far as it can go now, and returns it once it is complete.
  virtual std::optional<update_record> advance(attendance present) {
    return training_.advance(present.live_workers, present.is_overdue);
  }

  /// That step has been reported to the host.
  virtual void stepped() {}

  /// Whether a step is waiting for other servers, so that the pipeline must be left alone.
  virtual bool is_busy() const { return false; }
  /// The live servers that it waits for.
  virtual std::vector<member> awaited() const { return {}; }
  virtual std::vector<std::optional<double>> drifts() const { return {}; }

  /// The epoch in which this server hands out models. A backup has none.
  virtual std::optional<int64_t> leader_epoch() const { return 0; }
  /// Whether, as far as the other servers go, this one may begin to hand out models.
  virtual bool is_ready() const { return true; }
  /// Whether it is certain that no other server is the primary.
  virtual bool has_lease() const { return true; }

  /// Whether a server that takes over is sure to find a replica among the workers that pass.
  virtual bool would_outlive(const std::function<bool(member)>& /*has_step*/) const { return true; }

  /// What the lease takes, as a phrase.
  virtual std::string missing_votes() const { return {}; }

  /// The servers that could take this one's place.
  virtual std::vector<int> successors() const { return {}; }

  /// Whether the other servers can do without this one, now that it has taken the last step.
  virtual bool is_settled() const { return true; }

  /// How the run ends for this server, if the others have decided that by word or by silence.
  const std::optional<ending>& decision() const { return decision_; }
  /// Whether that was by the word of a server that has the result.
  bool is_overruled() const { return is_overruled_; }

protected:
  std::vector<member> live_servers() const { return comm_.members().live_others(role::server); }

  pipeline& training_;
  communicator& comm_;
  std::optional<ending> decision_;
  bool is_overruled_ = false;
};

} // namespace starling
