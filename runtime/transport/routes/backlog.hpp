#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <set>
#include <utility>

#include <starling/actors/protocol/messages.hpp>

namespace starling::wire {

/// Bounds what one node has waiting in the mailboxes of actors here. Now and then a token follows
/// its messages into those mailboxes. When the last copy of the token is gone, the actors have
/// handled the messages before it.
class backlog {
public:
  using token_sender = std::function<void(member, std::shared_ptr<void>)>;

  explicit backlog(size_t bytes_max) : bytes_max_(bytes_max) {}

  size_t bytes_max() const { return bytes_max_; }
  bool is_full() const { return *waiting_bytes_ >= bytes_max_; }

  /// Counts a message that has just been delivered.
  void add(member to, size_t bytes, const token_sender& send) {
    *waiting_bytes_ += bytes;
    unfollowed_bytes_ += bytes;
    receivers_.insert(to);
    if (unfollowed_bytes_ < bytes_max_ / 4)
      return;
    const std::shared_ptr<void> token(
        nullptr, [waiting = waiting_bytes_, count = std::exchange(unfollowed_bytes_, 0)](void*) {
          *waiting -= count;
        });
    for (const auto who : std::exchange(receivers_, {}))
      send(who, token);
  }

private:
  size_t bytes_max_;
  std::shared_ptr<std::atomic<size_t>> waiting_bytes_ = std::make_shared<std::atomic<size_t>>();
  size_t unfollowed_bytes_ = 0;
  std::set<member> receivers_;
};

} // namespace starling::wire
