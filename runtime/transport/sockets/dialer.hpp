#pragma once

#include <functional>
#include <memory>
#include <mutex>

#include <starling/runtime/transport/sockets/sockets.hpp>

namespace starling::wire {

/// Dials on threads of its own. Nothing can interrupt a name lookup, so nobody waits for them: a
/// dial that outlives the dialer reports to no one.
class dialer {
public:
  struct result {
    file_descriptor socket;
    std::string failure;     ///< Unless the socket is open.
    bool is_refused = false; ///< Another user has the port, or this process has reached a limit.
  };

  using callback = std::function<void(result)>;

  dialer() = default;
  dialer(const dialer&) = delete;
  dialer& operator=(const dialer&) = delete;
  ~dialer();

  void dial_after(duration pause, config::address where, duration limit, trust whom, callback done);

private:
  struct callbacks {
    std::mutex mutex;
    std::map<int64_t, callback> waiting;
  };

  std::shared_ptr<callbacks> shared_ = std::make_shared<callbacks>();
  int64_t next_id_ = 0;
};

} // namespace starling::wire
