#include <utility>

#include <caf/actor_system.hpp>
#include <caf/send.hpp>
#include <caf/typed_event_based_actor.hpp>

#include <starling/actors/shell/actor.hpp>

namespace starling {
namespace {

class shell : public member_actor::base {
public:
  shell(caf::actor_config& config, const std::shared_ptr<actor_setup>& setup)
      : member_actor::base(config), setup_(std::move(*setup)) {}

protected:
  behavior_type make_behavior() override {
    return {
        [this](packet& message) { step(std::move(message)); },
        [this](tick next) {
          if (!has_ended_)
            delayed_anon_send(member_actor(this), setup_.tick_interval, next);
          step(next);
        },
        [this](wake_up alarm) { step(alarm); },
        [this](contribution& result) { step(std::move(result)); },
        [this](early_bucket& bucket) { step(std::move(bucket)); },
        [this](metrics_record& record) { step(std::move(record)); },
        [this](saved_loop& saved) { step(std::move(saved)); },
        [this](deal_wish wish) { step(wish); },
        [this](const halt& order) { step(order); },
        [this](const worker_gone& notice) { step(notice); },
        [this](checkpoint_now order) { step(order); },
        [this](set_learning_rate order) { step(lr_order{order.lr}); },
        [this](set_gossip order) { step(gossip_order{order.is_on}); },
        [this](const admission_order& order) { step(order); },
        [](const mailbox_token& /*token*/) {},
    };
  }

private:
  duration now() { return clock().now().time_since_epoch(); }

  void step(input next) {
    auto [messages, assignments, wake_ups, result] = setup_.machine->step(std::move(next), now());
    try {
      for (auto& message : messages)
        setup_.out->carry(std::move(message));
      for (auto& work : assignments)
        setup_.computer->assign(std::move(work));
    } catch (const std::exception& failure) { // Left to CAF, it would end the actor unheard.
      if (!result && !std::exchange(has_thrown_, true))
        step(halt{.end = {run_status::failed, to_string(setup_.self) + ": " + failure.what()},
                  .spares_workers = setup_.self.kind == role::peer});
    }
    for (const auto time : wake_ups)
      delayed_anon_send(member_actor(this), std::max(time - now(), duration{}), wake_up{});
    if (!result)
      return;
    has_ended_ = true;
    if (setup_.self.kind == role::worker)
      setup_.host->worker_ended(setup_.self, std::move(result->end));
    else
      setup_.host->concluded(std::move(*result));
  }

  actor_setup setup_;
  bool has_ended_ = false;
  bool has_thrown_ = false;
};

} // namespace

caf::actor spawn_member(caf::actor_system& system, actor_setup setup) {
  return caf::actor_cast<caf::actor>(
      system.spawn<shell>(std::make_shared<actor_setup>(std::move(setup))));
}

void deliver(const caf::actor_addr& receiver, packet message) {
  caf::anon_send(caf::actor_cast<member_actor>(receiver), std::move(message));
}

} // namespace starling
