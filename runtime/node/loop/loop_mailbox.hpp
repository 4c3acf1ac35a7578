#pragma once

#include <condition_variable>
#include <mutex>

#include <caf/actor.hpp>
#include <caf/send.hpp>

#include <starling/actors/shell/actor.hpp>

namespace starling {

class node_store;

/// Where an application's loop, on a thread of its own, meets its worker or peer. Neither waits for
/// the other, and only the newest assignment of each purpose is kept.
class loop_mailbox : public trainer {
public:
  /// The place that the process has taken.
  struct seat {
    std::string node;
    int rank = 0; ///< Also 0 for a node that only serves.
    device kernels;
  };

  // -- For the host -------------------------------------------------------------------------------

  void attach(seat taken, caf::actor client);
  void keep_state_in(std::shared_ptr<node_store> store);
  /// Comes before the actor system goes.
  void detach();
  /// A `finish` replaces work that waits, and only the first counts.
  void assign(assignment work) override;
  /// Nothing more will come.
  void close();

  // -- For the loop -------------------------------------------------------------------------------

  /// A score comes first, then the rest. Nothing after `limit`, or once all is over.
  std::optional<assignment> next(duration limit);
  /// Whether the work that was last handed out has become pointless.
  bool has_news() const;
  bool is_over() const;
  seat place() const;
  /// Once it has had an assignment.
  std::shared_ptr<node_store> store() const;

  /// A `contribution`, a `metrics_record` or a `halt`. It is dropped if the actor has gone.
  template <class Message>
  void send(Message message) const {
    const std::scoped_lock lock(mutex_);
    if (client_)
      caf::anon_send(client_, std::move(message));
  }

private:
  mutable std::mutex mutex_;
  std::condition_variable changed_;
  seat seat_;
  std::shared_ptr<node_store> store_;
  caf::actor client_;
  std::optional<assignment> score_;
  std::optional<assignment> work_;
  bool has_finished_ = false;
  bool is_closed_ = false;
};

} // namespace starling
