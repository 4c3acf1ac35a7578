#pragma once

#include <starling/actors/server_core.hpp>

namespace starling {

/// What a server does about the other servers. This class is the case that there are none.
class replication {
public:
  explicit replication(server_core& core) : core_(core) {}
  virtual ~replication() = default;

  /// Another server has started, restarted or come back.
  virtual void meet(int /*server*/) {}
  /// Takes any message from a live server.
  virtual void hear(const packet& /*message*/) {}
  /// Takes the heartbeat of a live worker.
  virtual void overhear(const heartbeat& /*message*/) {}
  virtual void tick() {}
  /// Acts on whatever the last message has made due.
  virtual void review() {}

  /// The epoch in which this server hands out models. A backup has none.
  virtual std::optional<int64_t> reign() const { return 0; }
  /// Whether, as far as the other servers go, it may begin to.
  virtual bool is_ready() const { return true; }
  /// Whether the other servers can do without it, now that it has done the last step.
  virtual bool is_settled() const { return true; }

  /// How the run ends for this server, if the others have decided that by word or by silence.
  const std::optional<ending>& outcome() const { return outcome_; }

protected:
  server_core& core_;
  std::optional<ending> outcome_;
};

std::unique_ptr<replication> make_replication(const config::replication_table& settings,
                                              server_core& core);

} // namespace starling
