#include <caf/actor_system.hpp>
#include <caf/actor_system_config.hpp>
#include <caf/io/middleman.hpp>
#include <caf/thread_hook.hpp>

#include <starling/runtime/node/hosting/actor_system.hpp>
#include <starling/runtime/system/cores.hpp>
#include <starling/runtime/system/shortage.hpp>

namespace starling {
namespace {

/// Beside its scheduler's, CAF has threads for its clock, its I/O, its printer and its dialling.
constexpr size_t caf_helper_threads = 4;
/// An epoll instance and a pipe.
constexpr size_t caf_descriptors = 3;

struct kernel_thread_limit : caf::thread_hook {
  void init(caf::actor_system& /*system*/) override {}
  void thread_started() override { limit_kernel_threads(); }
  void thread_terminates() override {}
};

} // namespace

own_actor_system::own_actor_system() : config_(std::make_unique<caf::actor_system_config>()) {
  config_->load<caf::io::middleman>();
  // Work stealing polls when idle, on cores that the trainers want.
  config_->set("scheduler.policy", caf::atom("sharing"));
  // Only the server's handlers take long, and they bring their own threads. Heartbeats need one
  // more, even on a single core.
  const auto threads = static_cast<size_t>(std::min(usable_cores() + 1, 4));
  config_->set("scheduler.max-threads", threads);
  config_->add_thread_hook<kernel_thread_limit>();
  // These would decode for BASP, which the wire does not use.
  config_->set("middleman.workers", size_t{0});
  // The wire reads megabytes at each call, and other connections must get their turn.
  config_->set("middleman.max-consecutive-reads", size_t{1});
  // CAF ends the process if it lacks either.
  require_descriptors(caf_descriptors + descriptors_reserved, "for the actor system");
  require_threads(threads + caf_helper_threads);
  system_ = std::make_unique<caf::actor_system>(*config_);
}

own_actor_system::~own_actor_system() = default;

} // namespace starling
