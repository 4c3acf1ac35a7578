#include <utility>

#include <caf/send.hpp>
#include <fmt/format.h>

#include <starling/runtime/node/hosting/trainer_thread.hpp>
#include <starling/runtime/system/shortage.hpp>

namespace starling {

void trainer_thread::start(caf::actor client, const training_backend& backend) {
  thread_ = start_thread<std::jthread>([this, &backend, client = std::move(client)](
                                           const std::stop_token& stopped) {
    try {
      backend.adopt_trainer_threads();
      while (auto work = next_assignment(stopped)) {
        const auto began = std::chrono::steady_clock::now();
        auto result = learner_->compute(who_.rank, *work);
        result.id = work->id;
        result.took = std::chrono::steady_clock::now() - began;
        work.reset(); // The server can then reuse this snapshot's memory for its next one.
        caf::anon_send(client, std::move(result));
      }
    } catch (const std::exception& failure) {
      const auto text = explained(failure); // LibTorch appends a stack trace.
      caf::anon_send(
          client, halt{{.status = run_status::failed,
                        .reason = fmt::format("{} could not compute a gradient: {}",
                                              to_string(who_), text.substr(0, text.find('\n')))}});
    }
  });
}

void trainer_thread::assign(assignment work) {
  {
    const std::scoped_lock lock(mutex_);
    pending_ = std::move(work);
  }
  assigned_.notify_one();
}

std::optional<assignment> trainer_thread::next_assignment(const std::stop_token& stopped) {
  std::unique_lock lock(mutex_);
  assigned_.wait(lock, stopped, [&] { return pending_.has_value(); });
  return stopped.stop_requested() ? std::nullopt : std::exchange(pending_, std::nullopt);
}

} // namespace starling
