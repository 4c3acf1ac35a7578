#include <caf/actor_system.hpp>
#include <caf/typed_event_based_actor.hpp>

#include <starling/actors/contact/median_contact.hpp>
#include <starling/actors/contact/primary_contact.hpp>
#include <starling/actors/gradient_filter.hpp>

namespace starling {
namespace {

std::unique_ptr<contact> make_contact(worker_setup& setup) {
  if (setup.lying_servers > 0)
    return std::make_unique<median_contact>(setup);
  return std::make_unique<primary_contact>(setup);
}

class worker : public worker_actor::base {
public:
  worker(caf::actor_config& config, worker_setup setup)
      : worker_actor::base(config),
        setup_(std::move(setup)),
        filter_(setup_.filter),
        servers_(make_contact(setup_)) {}

protected:
  behavior_type make_behavior() override {
    return {
        [this](model& message) { handle(std::move(message)); },
        [this](const verdict& message) { handle(message); },
        [this](const heartbeat& message) { handle(message); },
        [this](const stop& message) { handle(message); },
        [this](tick beat) { guarded([&] { on_tick(beat); }); },
        [this](const halt& order) { guarded([&] { depart(order.end); }); },
        [this](contribution& result) { guarded([&] { on_contribution(result); }); },
    };
  }

private:
  template <class Handler>
  void guarded(Handler handler) {
    if (farewell_)
      return;
    try {
      handler();
      if (!farewell_)
        review();
    } catch (const std::exception& failure) {
      depart({.status = run_status::failed,
              .reason = to_string(setup_.out.self()) + ": " + failure.what()});
    }
  }

  void handle(packet message) {
    const auto from = head_of(message).from;
    if (from.kind != role::server || from.rank < 0 || from.rank >= setup_.servers)
      return;
    if (farewell_)
      setup_.out.send(from, *farewell_); // It still counts on us, so the first one was lost.
    guarded([&] { servers_->hear(std::move(message)); });
  }

  void on_tick(tick beat) {
    if (beat.repeats)
      delayed_anon_send(worker_actor(this), setup_.beat.tick, beat);
    servers_->tick();
  }

  void review() {
    auto next = servers_->outcome() ? std::nullopt : servers_->next_job();
    if (const auto& end = servers_->outcome()) {
      depart(*end);
    } else if (next) {
      if (next->momentum)
        filter_.restore(std::move(*next->momentum));
      setup_.computer->assign(
          {.batch = next->seq - 1, .values = std::move(next->values), .id = ++assignment_id_});
    }
  }

  void on_contribution(contribution& result) {
    if (!servers_->is_computing() || result.id != assignment_id_)
      return; // The server has restarted since, or this worker has.
    servers_->submit({.gradient = filter_.apply(result.gradient),
                      .buffers = std::move(result.buffers),
                      .examples = result.examples,
                      .loss = {result.loss}});
  }

  void depart(ending end) {
    farewell_ = {.status = end.status, .reason = end.reason_or_status()};
    servers_->tell_all(*farewell_);
    setup_.host->worker_ended(setup_.out.self(), std::move(end));
  }

  worker_setup setup_;
  gradient_filter filter_;
  std::unique_ptr<contact> servers_;
  uint64_t assignment_id_ = setup_.out.incarnation();
  std::optional<starling::leave> farewell_; ///< Once it has ended.
};

} // namespace

worker_actor spawn_worker(caf::actor_system& system, worker_setup setup) {
  return system.spawn<worker>(std::move(setup));
}

} // namespace starling
