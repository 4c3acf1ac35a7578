#include <utility>

#include <caf/actor_system.hpp>
#include <caf/typed_event_based_actor.hpp>
#include <fmt/format.h>

#include <starling/actors/gradient_filter.hpp>
#include <starling/actors/worker.hpp>
#include <starling/config/text.hpp>

namespace starling {
namespace {

/// A worker's dealings with one incarnation of a server, in one epoch.
struct server_session {
  uint64_t incarnation = 0; ///< 0 until the server is first heard.
  int64_t newest_seq = 0;   ///< Of the models received.
  bool has_computed = false;
  std::optional<model> unused;   ///< The newest model, until the trainer is free for it.
  std::optional<push> preparing; ///< The push that the trainer is computing.
  std::optional<push> in_flight; ///< Kept until its verdict, in case it must be sent again.
};

class worker : public worker_actor::base {
public:
  worker(caf::actor_config& config, worker_setup setup)
      : worker_actor::base(config),
        out_(std::move(setup.out)),
        host_(std::move(setup.host)),
        trainer_(std::move(setup.computer)),
        sizes_(setup.sizes),
        filter_(setup.filter),
        beat_(setup.beat),
        servers_(setup.servers) {}

protected:
  behavior_type make_behavior() override {
    return {
        [this](model& message) { handle(message); },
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
    if (has_ended_)
      return;
    try {
      handler();
      assign_if_free();
    } catch (const std::exception& failure) {
      fail(failure.what());
    }
  }

  template <class Message>
  void handle(Message& message) {
    if (!is_from_primary(message.head))
      return;
    if (has_ended_)
      out_.send(message.head.from, farewell_); // It still counts on us, so the first one was lost.
    guarded([&] {
      hear(message.head);
      on(message);
    });
  }

  bool is_from_primary(const envelope& head) const {
    if (head.epoch < out_.epoch() || head.from != primary_of(head.epoch, servers_))
      return false;
    // If we took the wrong incarnation for the newer, it will fall silent.
    return head.epoch > out_.epoch() || head.incarnation != replaced_incarnation_ ||
           is_server_lost_;
  }

  void hear(const envelope& head) {
    if (head.epoch > out_.epoch()) {
      out_.enter_epoch(head.epoch);
      server_ = head.from;
      session_ = {};
    }
    if (is_server_lost_ || session_.incarnation == 0)
      host_->happened(
          {.kind = "found", .subject = server_, .text = "has answered " + to_string(out_.self())});
    is_server_lost_ = false;
    silent_ticks_ = 0;
    if (head.incarnation != session_.incarnation)
      replaced_incarnation_ =
          std::exchange(session_, {.incarnation = head.incarnation}).incarnation;
  }

  void on(const heartbeat& /*message*/) {}

  void on(model& message) {
    if (message.seq <= session_.newest_seq || (message.continues && !session_.has_computed))
      return;
    if (!sizes_.fit(message.values.parameters, message.values.buffers) ||
        !(message.worker_momentum.empty() ||
          sizes_.fit(message.worker_momentum, message.values.buffers))) {
      fail(to_string(server_) + " sent a model of another shape; give all nodes the same file");
      return;
    }
    session_.newest_seq = message.seq;
    session_.unused = std::move(message);
  }

  void on(const verdict& message) {
    if (message.model_seq > session_.newest_seq)
      ask_server(true);
    if (!session_.in_flight || message.seq < session_.in_flight->seq)
      return;
    if (message.result == outcome::missing)
      out_.send(server_, *session_.in_flight);
    else if (message.result == outcome::malformed || message.result == outcome::future)
      fail(fmt::format("{} refused a gradient as {}; run the same build of Starling on all nodes",
                       to_string(server_), name_of(message.result)));
    else
      session_.in_flight.reset();
  }

  void on(const stop& message) {
    depart({.status = message.status, .reason = config::printable(message.reason, 1000)});
  }

  void assign_if_free() {
    if (has_ended_ || session_.preparing || session_.in_flight || !session_.unused)
      return;
    auto next = std::move(*session_.unused);
    session_.unused.reset();
    session_.preparing =
        push{.server_incarnation = session_.incarnation, .seq = next.seq, .version = next.version};
    // The server's copy is the one that belongs to its model, whichever of us has restarted.
    if (!std::exchange(session_.has_computed, true))
      filter_.restore(std::move(next.worker_momentum));
    trainer_->assign(
        {.batch = next.seq - 1, .values = std::move(next.values), .id = ++assignment_id_});
  }

  void on_contribution(contribution& result) {
    if (!session_.preparing || result.id != assignment_id_)
      return; // The server has restarted since, or this worker has.
    idle_ticks_ = 0;
    auto message = std::move(*session_.preparing);
    session_.preparing.reset();
    message.gradient = filter_.apply(result.gradient);
    message.buffers = std::move(result.buffers);
    message.examples = result.examples;
    message.loss = {result.loss};
    session_.in_flight = message;
    out_.send(server_, std::move(message));
  }

  void on_tick(tick beat) {
    if (beat.repeats)
      delayed_anon_send(worker_actor(this), beat_.tick, beat);
    tell_all_servers(heartbeat{.is_served = session_.incarnation != 0 && !is_server_lost_ &&
                                            !beat_.outlasts(silent_ticks_, beat_.timeout / 2)});
    // A wait counts as long once it spans a whole tick.
    if (!session_.preparing && (++idle_ticks_ > 1 || session_.incarnation == 0))
      ask_server(false);
    watch_server();
  }

  void tell_all_servers(const packet& message) {
    for (int rank = 0; rank < servers_; ++rank)
      out_.send(member::server(rank), message);
  }

  void ask_server(bool lacks_model) {
    out_.send(server_, pull{.seq = session_.in_flight ? session_.in_flight->seq : 0,
                            .lacks_model = lacks_model});
  }

  void watch_server() {
    const bool has_met = session_.incarnation != 0;
    ++silent_ticks_;
    if (has_met && !is_server_lost_ && beat_.outlasts(silent_ticks_, beat_.timeout)) {
      is_server_lost_ = true;
      silent_ticks_ = 1;
      host_->happened({.kind = "lost",
                       .subject = server_,
                       .text = fmt::format("is lost: silent for {}; waiting {} for it{}",
                                           config::to_string(beat_.timeout),
                                           config::to_string(beat_.join_timeout), or_a_backup()),
                       .is_trouble = true});
    }
    if ((!has_met || is_server_lost_) && beat_.outlasts(silent_ticks_, beat_.join_timeout))
      fail(
          fmt::format("waited {} for {}{}; start its node, check its address, or raise "
                      "network.join_timeout",
                      config::to_string(beat_.join_timeout), to_string(server_), or_a_backup()));
  }

  std::string_view or_a_backup() const { return servers_ > 1 ? " or a backup" : ""; }

  void fail(const std::string& reason) {
    depart({.status = run_status::failed, .reason = to_string(out_.self()) + ": " + reason});
  }

  void depart(ending end) {
    has_ended_ = true;
    session_ = {};
    farewell_.status = end.status;
    farewell_.reason = end.reason.empty() ? name_of(end.status) : end.reason;
    tell_all_servers(farewell_);
    host_->worker_ended(out_.self(), std::move(end));
  }

  outlet out_;
  std::shared_ptr<observer> host_;
  std::shared_ptr<trainer> trainer_;
  flat_sizes sizes_;
  gradient_filter filter_;
  pace beat_;
  int servers_;
  member server_ = member::server(0);
  server_session session_;
  uint64_t replaced_incarnation_ = 0;
  uint64_t assignment_id_ = out_.incarnation();
  bool is_server_lost_ = false;
  bool has_ended_ = false;
  int64_t idle_ticks_ = 0;
  int64_t silent_ticks_ = 0;
  leave farewell_;
};

} // namespace

worker_actor spawn_worker(caf::actor_system& system, worker_setup setup) {
  return system.spawn<worker>(std::move(setup));
}

} // namespace starling
