#include <thread>

#include <starling/runtime/system/shortage.hpp>
#include <starling/runtime/transport/frames/frames.hpp>
#include <starling/runtime/transport/sockets/dialer.hpp>

namespace starling::wire {

dialer::~dialer() {
  const std::scoped_lock lock(shared_->mutex);
  shared_->waiting.clear();
}

void dialer::dial_after(duration pause, config::address where, duration limit, trust whom,
                        callback done) {
  const auto attempt = [shared = shared_, id = ++next_id_, pause, where = std::move(where), limit,
                        whom] {
    std::this_thread::sleep_for(pause);
    result outcome;
    try {
      outcome.socket = dial(where, limit, whom);
    } catch (const std::exception& error) {
      outcome.failure = explained(error);
      outcome.is_refused = is_shortage(error) || dynamic_cast<const refusal*>(&error) != nullptr;
    }
    const std::scoped_lock lock(shared->mutex);
    if (auto waiting = shared->waiting.extract(id))
      waiting.mapped()(std::move(outcome));
  };
  const std::scoped_lock lock(shared_->mutex);
  try {
    start_thread(attempt).detach();
    shared_->waiting.emplace(next_id_, std::move(done));
  } catch (const shortage& failure) {
    done({.failure = failure.what(), .is_refused = true});
  }
}

} // namespace starling::wire
