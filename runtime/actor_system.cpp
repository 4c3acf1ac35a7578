#include <caf/actor_system.hpp>
#include <caf/actor_system_config.hpp>
#include <caf/io/middleman.hpp>

#include <starling/actors/serialization.hpp>
#include <starling/runtime/actor_system.hpp>

namespace starling {

own_actor_system::own_actor_system() : config_(std::make_unique<caf::actor_system_config>()) {
  config_->load<caf::io::middleman>();
  register_message_types(*config_);
  // Work stealing polls when idle, on cores that the trainers want.
  config_->set("scheduler.policy", caf::atom("sharing"));
  // Only the server's handlers take long, and they bring their own threads.
  config_->set("scheduler.max-threads", size_t{4});
  // These would decode for BASP, which the wire does not use.
  config_->set("middleman.workers", size_t{0});
  // The wire reads megabytes at each call, and other connections must get their turn.
  config_->set("middleman.max-consecutive-reads", size_t{1});
  system_ = std::make_unique<caf::actor_system>(*config_);
}

own_actor_system::~own_actor_system() = default;

} // namespace starling
