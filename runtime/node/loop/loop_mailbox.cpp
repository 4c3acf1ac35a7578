#include <thread>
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

std::optional<assignment>& loop_mailbox::slot_for(assignment::purpose what) {
  using enum assignment::purpose;
  if (what == save || what == score)
    return what == save ? save_ : score_;
  return what == assignment::purpose::deal ? deal_ : work_;
}

void loop_mailbox::assign(assignment work) {
  const std::scoped_lock lock(mutex_);
  if (has_finished_)
    return;
  has_finished_ = work.what == assignment::purpose::finish;
  auto& slot = slot_for(work.what);
  // A state to load must not be lost with the assignment that it came with.
  if (slot && slot->brief && work.brief && !work.brief->state)
    work.brief->state = std::move(slot->brief->state);
  slot = std::move(work);
  changed_.notify_one();
}

void loop_mailbox::close() {
  const std::scoped_lock lock(mutex_);
  is_closed_ = true;
  save_.reset();
  score_.reset();
  if (!has_finished_)
    work_.reset();
  changed_.notify_one();
}

std::optional<assignment> loop_mailbox::next(duration limit) {
  using clock = std::chrono::steady_clock;
  const auto began = clock::now();
  std::unique_lock lock(mutex_);
  // An exchange wakes several threads in turn, and each takes far longer on a core that has gone to
  // sleep. So a loop whose answers come quickly keeps its core awake, and gives way to them.
  while (was_quick_ && !has_any() && clock::now() - began < spin_max) {
    lock.unlock();
    std::this_thread::yield();
    lock.lock();
  }
  changed_.wait_for(lock, limit, [&] { return has_any(); });
  was_quick_ = clock::now() - began < spin_max;
  if (save_)
    return std::exchange(save_, std::nullopt);
  return std::exchange(score_ ? score_ : work_, std::nullopt);
}

bool loop_mailbox::await(duration limit) {
  std::unique_lock lock(mutex_);
  return changed_.wait_for(lock, limit, [&] { return has_any(); });
}

bool loop_mailbox::take_order_to_save() {
  const std::scoped_lock lock(mutex_);
  return std::exchange(save_, std::nullopt).has_value();
}

std::optional<dealt_examples> loop_mailbox::next_deal(duration limit) {
  std::unique_lock lock(mutex_);
  changed_.wait_for(lock, limit, [&] { return deal_ || has_finished_ || is_closed_; });
  const auto taken = std::exchange(deal_, std::nullopt);
  return taken ? std::optional(taken->examples) : std::nullopt;
}

bool loop_mailbox::is_ending() const {
  const std::scoped_lock lock(mutex_);
  return has_finished_ || is_closed_;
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
