#pragma once

#include <condition_variable>
#include <mutex>
#include <thread>

#include <caf/actor.hpp>

#include <starling/actors/shell/actor.hpp>
#include <starling/runtime/node/workload/learner.hpp>

namespace starling {

/// The built-in training loop: take weights, compute, hand back a contribution. It has a thread of
/// its own, so that its worker goes on answering however long a step takes.
class trainer_thread : public trainer {
public:
  trainer_thread(member who, std::unique_ptr<learner> model)
      : who_(who), learner_(std::move(model)) {}

  /// If a step throws, the worker or peer is halted with the reason. Throws `shortage`.
  void start(caf::actor client, const training_backend& backend);

  /// Waits for the step in progress.
  void stop() { thread_ = {}; }

  void assign(assignment work) override;

private:
  std::optional<assignment> next_assignment(const std::stop_token& stopped);

  member who_;
  std::unique_ptr<learner> learner_;
  std::mutex mutex_;
  std::condition_variable_any assigned_;
  std::optional<assignment> pending_;
  std::jthread thread_;
};

} // namespace starling
