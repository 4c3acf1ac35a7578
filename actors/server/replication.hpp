#pragma once

#include <starling/actors/server/server_core.hpp>

namespace starling {

/// What a server does about the other servers. This class is the case that there are none.
class replication {
public:
  explicit replication(server_core& core) : core_(core) {}
  virtual ~replication() = default;

  /// Another server has started, restarted or come back.
  virtual void meet(int /*server*/) {}
  /// Takes any other message from a live server.
  virtual void hear(const packet& /*message*/) {}
  /// A server's question is answered even when the run is over.
  virtual void answer(const pull& /*question*/) {}
  /// Takes the heartbeat of a live worker.
  virtual void overhear(const heartbeat& /*message*/) {}
  virtual void tick() {}
  /// Acts on whatever the last message has made due.
  virtual void review() {}

  /// Takes the next step as far as it can go now, and returns it once it is complete.
  virtual std::optional<update_record> advance(attendance present) {
    return core_.training.advance(present.live_workers, present.is_overdue);
  }

  /// That step has been reported to the host.
  virtual void stepped() {}

  /// Whether other servers train at the same time, so that workers may be ahead of this one.
  virtual bool has_rivals() const { return false; }
  /// Whether a step is waiting for other servers, so that the pipeline must be left alone.
  virtual bool is_busy() const { return false; }
  /// The live servers that it waits for.
  virtual std::vector<member> awaited() const { return {}; }
  virtual bool has_enough_servers() const { return true; }
  virtual std::vector<std::optional<double>> drifts() const { return {}; }

  /// The epoch in which this server hands out models. A backup has none.
  virtual std::optional<int64_t> leader_epoch() const { return 0; }
  /// Whether, as far as the other servers go, it may begin to.
  virtual bool is_ready() const { return true; }
  /// Whether the other servers can do without it, now that it has done the last step.
  virtual bool is_settled() const { return true; }

  /// How the run ends for this server, if the others have decided that by word or by silence.
  const std::optional<ending>& outcome() const { return outcome_; }
  /// Whether that was by the word of a server that has the result.
  bool is_overruled() const { return is_overruled_; }

protected:
  server_core& core_;
  std::optional<ending> outcome_;
  bool is_overruled_ = false;
};

std::unique_ptr<replication> make_replication(const config::replication_table& settings,
                                              server_core& core);

} // namespace starling
