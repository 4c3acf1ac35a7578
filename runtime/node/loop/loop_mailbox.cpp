#include <utility>

#include <starling/runtime/node/loop/loop_mailbox.hpp>

namespace starling {

void loop_mailbox::attach(hosted_node hosted, caf::actor client) {
  const std::scoped_lock lock(mutex_);
  hosted_ = std::move(hosted);
  client_ = std::move(client);
}

void loop_mailbox::keep_state_in(std::shared_ptr<node_store> store) {
  const std::scoped_lock lock(mutex_);
  store_ = std::move(store);
}

void loop_mailbox::detach() {
  const std::scoped_lock lock(mutex_);
  client_ = nullptr;
}

void loop_mailbox::assign(assignment work) {
  using enum assignment::purpose;
  const std::scoped_lock lock(mutex_);
  if (has_finished_)
    return;
  has_finished_ = work.what == finish;
  auto& slot = work.what == score ? score_ : work_;
  slot = std::move(work);
  changed_.notify_one();
}

void loop_mailbox::close() {
  const std::scoped_lock lock(mutex_);
  is_closed_ = true;
  score_.reset();
  if (!has_finished_)
    work_.reset();
  changed_.notify_one();
}

std::optional<assignment> loop_mailbox::next(duration limit) {
  std::unique_lock lock(mutex_);
  changed_.wait_for(lock, limit, [&] { return score_ || work_ || is_closed_; });
  return std::exchange(score_ ? score_ : work_, std::nullopt);
}

bool loop_mailbox::has_news() const {
  const std::scoped_lock lock(mutex_);
  return work_ || is_closed_;
}

bool loop_mailbox::is_over() const {
  const std::scoped_lock lock(mutex_);
  return is_closed_ && !work_;
}

loop_mailbox::hosted_node loop_mailbox::hosted() const {
  const std::scoped_lock lock(mutex_);
  return hosted_;
}

std::shared_ptr<node_store> loop_mailbox::store() const {
  const std::scoped_lock lock(mutex_);
  return store_;
}

} // namespace starling
