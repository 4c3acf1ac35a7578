#pragma once

#include <condition_variable>
#include <deque>
#include <mutex>

#include <starling/actors/observer.hpp>
#include <starling/runtime/models/learner.hpp>

namespace starling {

/// Where the run stands after an update.
struct measurement {
  int64_t step = 0;
  duration time{};
  int64_t examples = 0;
  double lr = 0;
  /// The mean over the updates since the last measurement.
  double train_loss = std::numeric_limits<double>::quiet_NaN();
  std::optional<weights> snapshot; ///< To evaluate, unless evaluation has fallen too far behind.
  std::optional<test_score> score;
};

struct timed_event {
  event news;
  int64_t step = 0;
  duration time{};
};

struct worker_result {
  member worker;
  ending end;
};

using report = std::variant<timed_event, measurement, server_result, worker_result>;

/// Takes the actors' reports without making them wait, and queues them for a thread that may:
/// evaluating, printing and saving all happen there.
class monitor : public observer {
public:
  struct settings {
    int64_t steps = 1;
    int64_t eval_every = 1;
    bool evaluates = false;
    std::function<duration()> clock; ///< The actors' clock.
  };

  explicit monitor(settings given) : settings_(std::move(given)) {}

  void happened(event news) override;
  void stepped(const update_record& update, duration time, const weights& snapshot) override;
  void server_ended(server_result result) override;
  void worker_ended(member worker, ending end) override;

  /// The oldest report, if there is one within `limit`. A `server_result` comes right after the
  /// measurement of its model.
  std::optional<report> next(duration limit);

  /// The newest update, without a snapshot.
  measurement latest() const;

  /// Gives up the evaluations that wait, but for that of the final model.
  void hurry();

private:
  void add(report item);
  void measure(std::optional<weights> snapshot);

  settings settings_;
  mutable std::mutex mutex_;
  std::condition_variable arrived_;
  std::deque<report> reports_;
  measurement latest_;
  double loss_sum_ = 0;
  int64_t losses_ = 0;
  size_t snapshot_bytes_ = 0;
  std::optional<duration> started_at_;
};

} // namespace starling
