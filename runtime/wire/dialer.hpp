#pragma once

#include <functional>
#include <memory>
#include <mutex>

#include <starling/runtime/wire/sockets.hpp>

namespace starling::wire {

/// Dials on threads of its own. Nothing can interrupt a name lookup, so nobody waits for them: a
/// dial that outlives the dialer reports to no one.
class dialer {
public:
  /// Gets an open socket, or else the reason.
  using callback = std::function<void(file_descriptor socket, std::string failure)>;

  dialer() = default;
  dialer(const dialer&) = delete;
  dialer& operator=(const dialer&) = delete;
  ~dialer();

  void dial_after(duration pause, config::address where, duration limit, callback done);

private:
  struct callbacks {
    std::mutex mutex;
    std::map<int64_t, callback> waiting;
  };

  std::shared_ptr<callbacks> shared_ = std::make_shared<callbacks>();
  int64_t next_id_ = 0;
};

} // namespace starling::wire
