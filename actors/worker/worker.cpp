#include <caf/actor_system.hpp>
#include <caf/typed_event_based_actor.hpp>

#include <starling/actors/worker/contributor.hpp>
#include <starling/actors/worker/median_session.hpp>
#include <starling/actors/worker/primary_session.hpp>
#include <starling/actors/worker/state_exchange.hpp>

namespace starling {
namespace {

std::unique_ptr<server_session> make_contact(worker_setup& setup) {
  if (setup.lying_servers > 0)
    return std::make_unique<median_session>(setup);
  return std::make_unique<primary_session>(setup);
}

class worker : public worker_actor::base {
public:
  worker(caf::actor_config& config, worker_setup setup)
      : worker_actor::base(config), setup_(std::move(setup)), servers_(make_contact(setup_)) {}

protected:
  behavior_type make_behavior() override {
    return {
        [this](model& message) { handle(std::move(message)); },
        [this](const verdict& message) { handle(message); },
        [this](const heartbeat& message) { handle(message); },
        [this](const stop& message) { handle(message); },
        [this](const state_request& message) { handle(message); },
        [this](const state_reply& message) { handle(message); },
        [this](metrics_record& content) {
          guarded([&] { application_.pass_on(std::move(content)); });
        },
        [this](tick beat) { guarded([&] { on_tick(beat); }); },
        [this](const halt& order) { guarded([&] { depart(order.end); }); },
        [this](contribution& result) { guarded([&] { on_contribution(result); }); },
        [](const mailbox_token& /*token*/) {},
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
    guarded([&] {
      application_.hear(message);
      servers_->hear(std::move(message));
    });
  }

  void on_tick(tick beat) {
    if (beat.repeats)
      delayed_anon_send(worker_actor(this), setup_.timing.tick, beat);
    servers_->tick();
    application_.tick();
  }

  void review() {
    auto next = servers_->outcome() ? std::nullopt : servers_->next_job();
    // Before a new job leaves the state of that time behind.
    if (servers_->take_checkpoint_notice())
      work_.checkpoint();
    if (!end_)
      end_ = servers_->outcome();
    if (end_ && (end_->status != run_status::finished || application_.conclude()))
      depart(*end_);
    else if (next)
      work_.begin(std::move(*next));
  }

  void on_contribution(contribution& result) {
    if (auto up = servers_->is_computing() && !end_ ? work_.take(std::move(result)) : std::nullopt)
      servers_->submit(std::move(*up));
  }

  void depart(ending end) {
    farewell_ = {.status = end.status, .reason = end.reason_or_status(), .has_quit = end.has_quit};
    servers_->tell_all(*farewell_);
    work_.checkpoint();
    setup_.host->worker_ended(setup_.out.self(), std::move(end));
  }

  worker_setup setup_;
  contributor work_{setup_};
  std::unique_ptr<server_session> servers_;
  worker_handover application_{setup_};
  std::optional<ending> end_;               ///< Once the servers have decided it.
  std::optional<starling::leave> farewell_; ///< Once it has ended.
};

} // namespace

worker_actor spawn_worker(caf::actor_system& system, worker_setup setup) {
  return system.spawn<worker>(std::move(setup));
}

} // namespace starling
