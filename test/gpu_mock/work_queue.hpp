#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <utility>

namespace starling::test::gpu_mock {

/// The work of a stream. It runs as late as CUDA allows: only when something waits for it. So code
/// that forgets to wait, or to order two streams, sees stale values every time.
class work_queue {
public:
  /// The work that was on a queue at some moment, as an event records it.
  struct mark {
    work_queue* queue = nullptr;
    uint64_t length = 0;

    bool is_reached() const { return queue == nullptr || queue->started_ >= length; }

    void reach() const {
      while (!is_reached())
        queue->run_next();
    }
  };

  void push(std::function<void()> work) { pending_.push_back(std::move(work)); }

  void wait_for(mark other) {
    push([other] { other.reach(); });
  }

  mark end() { return {.queue = this, .length = started_ + pending_.size()}; }

private:
  void run_next() {
    const auto work = std::move(pending_.front());
    pending_.pop_front();
    ++started_;
    work();
  }

  std::deque<std::function<void()>> pending_;
  uint64_t started_ = 0;
};

} // namespace starling::test::gpu_mock
