#include <starling/runtime/monitor.hpp>

namespace starling {
namespace {

/// Snapshots that wait for evaluation may hold this much, or else be just one.
constexpr size_t snapshot_bytes_max = size_t{256} << 20U;

size_t bytes_held_by(const measurement& point) {
  return point.snapshot ? flat_sizes::of(*point.snapshot).bytes() : 0;
}

} // namespace

void monitor::happened(event news) {
  const std::scoped_lock lock(mutex_);
  const auto now = settings_.clock();
  if (news.kind == "started")
    started_at_ = now;
  add(timed_event{
      .news = std::move(news), .step = latest_.step, .time = now - started_at_.value_or(now)});
}

void monitor::stepped(const update_record& update, duration time, const weights& snapshot) {
  const std::scoped_lock lock(mutex_);
  loss_sum_ += update.loss;
  ++losses_;
  latest_ = {.step = update.step,
             .time = time,
             .examples = update.examples,
             .lr = update.lr,
             .train_loss = loss_sum_ / static_cast<double>(losses_)};
  if (update.step % settings_.eval_every != 0 || update.step == settings_.steps)
    return;
  const bool has_room = snapshot_bytes_ == 0 ||
                        snapshot_bytes_ + flat_sizes::of(snapshot).bytes() <= snapshot_bytes_max;
  measure(has_room ? std::optional(snapshot) : std::nullopt);
}

void monitor::server_ended(server_result result) {
  if (result.end.status != run_status::finished)
    hurry();
  const std::scoped_lock lock(mutex_);
  if (result.steps > 0)
    measure(result.final_model);
  add(std::move(result));
}

void monitor::worker_ended(member worker, ending end) {
  const std::scoped_lock lock(mutex_);
  add(worker_result{.worker = worker, .end = std::move(end)});
}

std::optional<report> monitor::next(duration limit) {
  std::unique_lock lock(mutex_);
  if (!arrived_.wait_for(lock, limit, [&] { return !reports_.empty(); }))
    return std::nullopt;
  auto item = std::move(reports_.front());
  reports_.pop_front();
  if (const auto* point = std::get_if<measurement>(&item))
    snapshot_bytes_ -= bytes_held_by(*point);
  return item;
}

measurement monitor::latest() const {
  const std::scoped_lock lock(mutex_);
  return latest_;
}

void monitor::hurry() {
  const std::scoped_lock lock(mutex_);
  for (auto& item : reports_) {
    if (auto* point = std::get_if<measurement>(&item); point && point->step < latest_.step) {
      snapshot_bytes_ -= bytes_held_by(*point);
      point->snapshot.reset();
    }
  }
}

void monitor::add(report item) {
  reports_.push_back(std::move(item));
  arrived_.notify_one();
}

void monitor::measure(std::optional<weights> snapshot) {
  auto point = latest_;
  if (settings_.evaluates)
    point.snapshot = std::move(snapshot);
  snapshot_bytes_ += bytes_held_by(point);
  add(std::move(point));
  loss_sum_ = 0;
  losses_ = 0;
}

} // namespace starling
