#pragma once

#include <condition_variable>
#include <mutex>

#include <caf/actor.hpp>
#include <caf/send.hpp>

#include <starling/actors/shell/actor.hpp>

namespace starling {

class node_store;

/// Passes assignments from a worker or peer to an application's loop, which has a thread of its
/// own, and the loop's answers back. The actor never waits for the loop: a new assignment replaces
/// an unread one of the same purpose.
class loop_mailbox : public trainer {
public:
  /// The node of the cluster file that this process runs.
  struct hosted_node {
    std::string name;
    int rank = 0; ///< Also 0 for a node that only serves.
    device kernels;
  };

  // -- For the host -------------------------------------------------------------------------------

  void attach(hosted_node hosted, caf::actor client);
  void keep_state_in(std::shared_ptr<node_store> store);
  /// Call this before the actor system is destroyed.
  void detach();
  /// A `finish` replaces an unread assignment to train, and all after it are ignored.
  void assign(assignment work) override;
  /// The node has stopped, so no more assignments will come.
  void close();

  // -- For the loop -------------------------------------------------------------------------------

  /// One to save comes first, and then one to score. Nothing after `limit`, or once closed.
  std::optional<assignment> next(duration limit);
  /// Returns whether `next` has anything to give, or the mailbox is closed.
  bool await(duration limit);
  /// Takes out an assignment to save, if there is one.
  bool take_order_to_save();
  /// Nothing after `limit`, or once the run `is_ending`.
  std::optional<dealt_examples> next_deal(duration limit);
  bool is_ending() const;
  /// Whether newer weights have come, or the node has stopped.
  bool has_news() const;
  /// Whether the mailbox is closed, and its last assignment has been read.
  bool is_over() const;
  hosted_node hosted() const;
  /// Null until the first assignment has come.
  std::shared_ptr<node_store> store() const;

  /// Any local `input` of a member. It is dropped if the actor has gone.
  template <class Message>
  void send(Message message) const {
    const std::scoped_lock lock(mutex_);
    if (client_)
      caf::anon_send(client_, std::move(message));
  }

private:
  static constexpr duration spin_max = std::chrono::milliseconds(4);

  std::optional<assignment>& slot_for(assignment::purpose what);
  bool has_any() const { return save_ || score_ || work_ || is_closed_; }

  mutable std::mutex mutex_;
  std::condition_variable changed_;
  hosted_node hosted_;
  std::shared_ptr<node_store> store_;
  caf::actor client_;
  std::optional<assignment> save_;
  std::optional<assignment> score_;
  std::optional<assignment> deal_;
  std::optional<assignment> work_;
  bool was_quick_ = false; ///< The last wait for work.
  bool has_finished_ = false;
  bool is_closed_ = false;
};

} // namespace starling
