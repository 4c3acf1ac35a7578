#pragma once

#include <starling/actors/server/checkpointer.hpp>

// What a server tells its host about its workers.

namespace starling {

/// All but the server's own `state`.
status_report server_status(const pipeline& training, const communicator& comm,
                            const checkpointer& counts);

/// Passes on what the workers' loops log, within limits that keep a worker from filling the disk.
class metrics_relay {
public:
  /// The references must outlive it.
  metrics_relay(const pipeline& training, observer& host) : training_(training), host_(host) {}

  void pass_on(const user_metrics& message);
  void tick() { records_in_tick_.clear(); }

private:
  const pipeline& training_;
  observer& host_;
  std::map<member, int> records_in_tick_;
};

} // namespace starling
