#include <caf/scheduler/test_coordinator.hpp>

#include <starling/actors/shell/virtual_system.hpp>

namespace starling {
namespace {

caf::scheduler::test_coordinator& scheduler_of(caf::actor_system& system) {
  return static_cast<caf::scheduler::test_coordinator&>(system.scheduler());
}

} // namespace

virtual_system::testing_config::testing_config() {
  set("scheduler.policy", caf::atom("testing"));
}

virtual_system::virtual_system() : system_(config_) {
  system_.await_actors_before_shutdown(false);
}

virtual_system::~virtual_system() {
  settle();
  actions_.clear();
  system_.clock().cancel_all();
  settle();
}

void virtual_system::after(duration pause, std::function<void()> action) {
  actions_.emplace(now() + pause, std::move(action));
}

void virtual_system::settle() {
  scheduler_of(system_).run();
}

bool virtual_system::step(duration until) {
  settle();
  auto& clock = scheduler_of(system_).clock();
  const auto never = duration::max();
  const auto action_due = actions_.empty() ? never : actions_.begin()->first;
  const auto timer_due =
      clock.has_pending_timeout() ? clock.schedule().begin()->first.time_since_epoch() : never;
  if (const auto due = std::min(action_due, timer_due); due == never || due > until)
    return false;
  if (action_due <= timer_due) {
    clock.current_time = caf::actor_clock::time_point(action_due);
    actions_.extract(actions_.begin()).mapped()();
  } else {
    clock.trigger_timeout();
  }
  settle();
  return true;
}

void virtual_system::pass(duration time) {
  const auto end = now() + time;
  while (step(end)) {
  }
  scheduler_of(system_).clock().current_time = caf::actor_clock::time_point(end);
}

} // namespace starling
