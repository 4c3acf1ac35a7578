#include <cmath>
#include <utility>

#include <starling/actors/faults/throttle.hpp>
#include <starling/actors/protocol/link.hpp>
#include <starling/actors/protocol/serialization.hpp>

namespace starling {
namespace {

duration time_for(double bytes, double bytes_per_second) {
  return std::chrono::ceil<duration>(std::chrono::duration<double>(bytes / bytes_per_second));
}

} // namespace

void throttle::set_rate(double bytes_per_second) {
  catch_up();
  if (std::exchange(bytes_per_second_, bytes_per_second) != bytes_per_second)
    await_next_end();
}

void throttle::add(member connection, item next) {
  if (overtakes(next.message)) {
    const auto bytes = static_cast<double>(encoded_size(next.message));
    pass_at_once(std::move(next), time_for(bytes, bytes_per_second_));
  } else if (const auto busy = flows_.find(connection); busy != flows_.end()) {
    auto& queue = busy->second.queue;
    waiting_ -= queue.size();
    queue.add(std::move(next));
    waiting_ += queue.size();
  } else {
    catch_up();
    begin(connection, std::move(next));
    await_next_end();
  }
}

void throttle::pass_at_once(item next, duration takes) {
  around_.begin(next);
  around_.after(takes, [this, next = std::move(next)] { around_.end(next); });
}

void throttle::catch_up() {
  const std::chrono::duration<double> since =
      around_.now() - std::exchange(served_at_, around_.now());
  if (flows_.empty())
    served_ = 0;
  else if (since.count() > 0 && std::isfinite(bytes_per_second_))
    served_ += since.count() * bytes_per_second_ / static_cast<double>(flows_.size());
}

void throttle::begin(member connection, item next) {
  ends_.emplace(served_ + static_cast<double>(encoded_size(next.message)), connection);
  around_.begin(flows_[connection].passing = std::move(next));
  if (std::isfinite(bytes_per_second_))
    watch();
}

void throttle::await_next_end() {
  ++timers_set_;
  if (ends_.empty())
    return;
  const double bytes = std::max(0.0, ends_.begin()->first - served_);
  around_.after(time_for(bytes * static_cast<double>(flows_.size()), bytes_per_second_),
                [this, timer = timers_set_] {
                  if (timer == timers_set_)
                    end_next();
                });
}

void throttle::end_next() {
  catch_up();
  const auto connection = ends_.extract(ends_.begin()).mapped();
  auto& own = flows_.at(connection);
  auto passed = std::move(own.passing);
  if (auto next = own.queue.take()) {
    --waiting_;
    begin(connection, std::move(*next));
  } else {
    flows_.erase(connection);
  }
  has_been_idle_ |= flows_.empty();
  await_next_end();
  around_.end(std::move(passed));
}

void throttle::watch() {
  if (std::exchange(is_watching_, true))
    return;
  has_been_idle_ = false;
  around_.after(around_.tick, [this] {
    is_watching_ = false;
    if (flows_.empty())
      return;
    if (!has_been_idle_)
      tell_of_progress();
    watch();
  });
}

// Only transfers count, as on the wire. The small messages that are sent on every tick can fill a
// very thin link for ever, and no time limit would then run out.
void throttle::tell_of_progress() {
  std::map<std::pair<member, member>, envelope> pairs;
  bool has_transfer = false;
  const auto note = [&](const item& next) {
    const auto& head = head_of(next.message);
    pairs[{head.from, head.to}] = head;
    has_transfer |= type_of(next.message).is_transfer();
  };
  for (const auto& [connection, own] : flows_) {
    note(own.passing);
    std::ranges::for_each(own.queue.items(), note);
  }
  if (has_transfer)
    for (const auto& [ends, head] : pairs)
      pass_at_once({progress{head}}, {});
}

} // namespace starling
