#include <caf/scheduler/test_coordinator.hpp>

#include <starling/actors/admission/registry.hpp>
#include <starling/test/support/fixture.hpp>

namespace starling::test {
namespace {

caf::scheduler::test_coordinator& scheduler_of(caf::actor_system& system) {
  return dynamic_cast<caf::scheduler::test_coordinator&>(system.scheduler());
}

} // namespace

settings::settings(int workers, const std::vector<std::string>& assignments) {
  config::document file("run.steps = 1000000\n[[node]]\nname = 'all'\nservers = 1", "test.toml");
  file.set("node.0.workers=" + std::to_string(workers));
  for (const auto& assignment : assignments)
    file.set(assignment);
  cluster = config::read_cluster(file);
  training = {.make_rule = read_admission_rule(file, cluster),
              .optimizer = cluster.optimizer,
              .workers = workers,
              .steps = cluster.run.steps.value_or(1)};
  file.check();
}

virtual_system::testing_config::testing_config() {
  set("scheduler.policy", caf::atom("testing"));
  register_message_types(*this);
}

virtual_system::virtual_system() : system_(config_) {
  system_.await_actors_before_shutdown(false);
}

virtual_system::~virtual_system() {
  for (const auto& actor : actors_)
    caf::anon_send_exit(actor, caf::exit_reason::user_shutdown);
  actors_.clear();
  settle();
  system_.clock().cancel_all();
}

void virtual_system::settle() {
  scheduler_of(system_).run();
}

void virtual_system::pass(duration time) {
  auto& clock = scheduler_of(system_).clock();
  const auto end = clock.now() + time;
  for (settle(); clock.has_pending_timeout() && clock.schedule().begin()->first <= end; settle())
    clock.trigger_timeout();
  clock.current_time = end;
}

std::string recorder::take_events() {
  std::string text;
  for (const auto& news : std::exchange(events, {}))
    text += (text.empty() ? "" : ", ") + news.kind + " " + to_string(news.subject);
  return text;
}

} // namespace starling::test
