#include <system_error>
#include <thread>

#include <starling/runtime/wire/dialer.hpp>

namespace starling::wire {

dialer::~dialer() {
  const std::scoped_lock lock(shared_->mutex);
  shared_->waiting.clear();
}

void dialer::dial_after(duration pause, config::address where, duration limit, callback done) {
  const auto attempt = [shared = shared_, id = ++next_id_, pause, where = std::move(where), limit] {
    std::this_thread::sleep_for(pause);
    file_descriptor socket;
    std::string failure;
    try {
      socket = dial(where, limit);
    } catch (const std::exception& error) {
      failure = error.what();
    }
    const std::scoped_lock lock(shared->mutex);
    if (auto waiting = shared->waiting.extract(id))
      waiting.mapped()(std::move(socket), std::move(failure));
  };
  const std::scoped_lock lock(shared_->mutex);
  try {
    std::thread(attempt).detach();
    shared_->waiting.emplace(next_id_, std::move(done));
  } catch (const std::system_error& failure) {
    done({}, std::string("cannot start a thread: ") + failure.what());
  }
}

} // namespace starling::wire
