#include <utility>

#include <caf/actor_system.hpp>
#include <caf/typed_event_based_actor.hpp>
#include <fmt/format.h>

#include <starling/actors/server.hpp>
#include <starling/config/text.hpp>

namespace starling {
namespace {

/// After Ctrl-C, the user is waiting: a frozen worker gets this long to acknowledge the stop.
constexpr duration hurried_farewell = std::chrono::seconds(1);

class server : public server_actor::base {
public:
  server(caf::actor_config& config, server_setup setup)
      : server_actor::base(config),
        out_(std::move(setup.out)),
        host_(std::move(setup.host)),
        beat_(setup.beat),
        workers_(setup.training.workers, setup.min_workers, setup.beat),
        sent_seq_(static_cast<size_t>(setup.training.workers)),
        pipeline_(std::move(setup.training), std::move(setup.start)) {}

protected:
  behavior_type make_behavior() override {
    return {
        [this](const pull& message) { handle(message); },
        [this](const push& message) { handle(message); },
        [this](const heartbeat& message) { handle(message); },
        [this](const leave& message) { handle(message); },
        [this](tick) { guarded([&] { on_tick(); }); },
        [this](const halt& order) { guarded([&] { on_halt(order); }); },
        [this](const worker_gone& notice) { guarded([&] { on_gone(notice); }); },
    };
  }

private:
  enum class phase : uint8_t { gathering, training, paused, stopping, ended };

  /// A kernel that fails, say for lack of memory, fails the run. Left to CAF, it would silently
  /// kill this actor.
  template <class Handler>
  void guarded(Handler handler) {
    if (phase_ == phase::ended)
      return;
    try {
      handler();
      review();
    } catch (const std::exception& failure) {
      fail(fmt::format("{}: {}", to_string(out_.self()), failure.what()));
    }
  }

  template <class Message>
  void handle(const Message& message) {
    guarded([&] {
      if (hear(message.head))
        on(message, message.head.from.rank);
    });
  }

  // -- Membership ---------------------------------------------------------------------------------

  /// Any message shows that its sender is alive. Returns whether to act on it too.
  bool hear(const envelope& head) {
    const auto who = head.from;
    if (who.kind != role::worker || who.rank < 0 || who.rank >= workers_.size())
      return false;
    const auto news = workers_.hear(head);
    if (news == roster::news::joined) {
      host_->happened({.kind = "joined", .subject = who, .text = "joined"});
      sent_seq_.at(who.rank) = 0;
      if (phase_ == phase::training)
        hand_out(who.rank);
    }
    return news != roster::news::ignored;
  }

  void on(const heartbeat& /*message*/, int /*rank*/) {}

  void on(const leave& message, int rank) {
    if (phase_ == phase::stopping)
      workers_.set(rank, presence::finished);
    else
      drop(rank, presence::left, "left: " + config::printable(message.reason));
  }

  void on_gone(const worker_gone& notice) {
    workers_.rule_out(notice.rank);
    if (workers_.is_live(notice.rank))
      drop(notice.rank, presence::lost, "is lost: " + notice.reason);
    if (workers_.possible() < workers_.needed(started_at_.has_value()))
      fail(fmt::format("too few workers are left to go on without {}: {}",
                       to_string(member::worker(notice.rank)), notice.reason));
  }

  void drop(int rank, presence state, std::string text) {
    workers_.set(rank, state);
    if (phase_ != phase::gathering)
      pipeline_.write_off(rank);
    held_.erase(rank);
    host_->happened({.kind = std::string(name_of(state)),
                     .subject = member::worker(rank),
                     .text = std::move(text),
                     .is_trouble = true});
  }

  void on_tick() {
    delayed_anon_send(server_actor(this), beat_.tick, tick{});
    for (const int rank : workers_.tick())
      drop(rank, presence::lost, "is lost: silent for " + config::to_string(beat_.timeout));
    ++ticks_in_phase_;
    if (phase_ == phase::stopping) {
      tell_live(stop{.status = end_.status, .reason = end_.reason});
      return;
    }
    tell_live(heartbeat{});
    if (phase_ != phase::training && beat_.outlasts(ticks_in_phase_, beat_.join_timeout))
      fail(
          fmt::format("waited {} for {}; start the missing nodes, or change "
                      "network.join_timeout or protocol.min_workers",
                      config::to_string(beat_.join_timeout), workers_.missing()));
  }

  void tell_live(const packet& message) {
    for (int rank = 0; rank < workers_.size(); ++rank)
      if (workers_.is_live(rank))
        out_.send(member::worker(rank), message);
  }

  // -- Phases -------------------------------------------------------------------------------------

  void enter(phase next) {
    phase_ = next;
    ticks_in_phase_ = 0;
  }

  /// Moves on to whichever phase the last message has made due.
  void review() {
    const int needed = workers_.needed(started_at_.has_value());
    const bool enough = workers_.live() >= needed;
    if (phase_ == phase::training && !enough) {
      enter(phase::paused);
      announce("paused", true,
               fmt::format("paused at step {} with {} of {} workers needed; waiting {} for {}",
                           pipeline_.version(), workers_.live(), needed,
                           config::to_string(beat_.join_timeout), workers_.missing()));
    } else if ((phase_ == phase::gathering || phase_ == phase::paused) && enough) {
      const auto* kind = started_at_ ? "resumed" : "started";
      announce(kind, false, fmt::format("{} with {} workers", kind, workers_.live()));
      begin_training();
    } else if (phase_ == phase::training) {
      advance(); // One worker fewer can complete a round.
    }
    if (phase_ == phase::stopping &&
        (workers_.live() == 0 || beat_.outlasts(ticks_in_phase_, beat_.timeout)))
      report_result();
  }

  void announce(const char* kind, bool is_trouble, std::string text) {
    host_->happened(
        {.kind = kind, .subject = out_.self(), .text = std::move(text), .is_trouble = is_trouble});
  }

  void begin_training() {
    enter(phase::training);
    started_at_ = started_at_.value_or(clock().now());
    advance();
    for (const auto& [rank, message] : std::exchange(held_, {}))
      on(message, rank);
    hand_out_to_all();
  }

  void fail(std::string reason) {
    stop_workers({.status = run_status::failed, .reason = std::move(reason)});
  }

  void on_halt(const halt& order) {
    if (phase_ == phase::stopping) {
      report_result();
      return;
    }
    stop_workers(order.end);
    delayed_anon_send(server_actor(this), hurried_farewell, order);
  }

  void stop_workers(ending end) {
    if (phase_ == phase::stopping || phase_ == phase::ended)
      return;
    end_ = std::move(end);
    enter(phase::stopping);
    tell_live(stop{.status = end_.status, .reason = end_.reason});
  }

  void report_result() {
    enter(phase::ended);
    server_result result{.end = end_,
                         .final_model = pipeline_.model(),
                         .steps = pipeline_.version(),
                         .examples = pipeline_.examples(),
                         .time = last_update_after_,
                         .bytes_up = workers_.bytes_sent(),
                         .bytes_down = out_.bytes_sent(),
                         .staleness_bound = pipeline_.rule().bound(),
                         .records = pipeline_.records()};
    for (int rank = 0; rank < workers_.size(); ++rank)
      result.states.push_back(workers_.is_live(rank) ? presence::lost : workers_.state(rank));
    host_->server_ended(std::move(result));
  }

  // -- Training -----------------------------------------------------------------------------------

  void on(const pull& message, int rank) {
    if (phase_ == phase::stopping) {
      out_.send(message.head.from, stop{.status = end_.status, .reason = end_.reason});
    } else if (phase_ != phase::training) {
      out_.send(message.head.from, heartbeat{});
    } else {
      if (message.lacks_model) {
        sent_seq_.at(rank) = 0;
        hand_out(rank);
      }
      if (message.seq > pipeline_.records().at(rank).last_seq)
        answer(rank, message.seq, outcome::missing);
      else
        repeat_last_verdict(rank);
    }
  }

  void on(const push& message, int rank) {
    if (phase_ == phase::paused)
      held_.insert_or_assign(rank, message);
    if (phase_ != phase::training)
      return;
    // Once a restarted server's version has caught up, work from before it would look fresh.
    if (message.server_incarnation != out_.incarnation()) {
      pipeline_.count_rejection(rank, outcome::stale);
      return;
    }
    if (message.seq > pipeline_.seq_due(rank)) {
      pipeline_.count_rejection(rank, outcome::future);
      answer(rank, message.seq, outcome::future);
      return;
    }
    const auto result = pipeline_.judge(message, workers_.live());
    if (result == outcome::non_finite && pipeline_.records().at(rank).rejected.at(result) == 1)
      host_->happened({.kind = "non_finite",
                       .subject = message.head.from,
                       .text = "sent a non-finite gradient; such gradients are counted, not used",
                       .is_trouble = true});
    advance();
    hand_out(rank);
    if (result == outcome::malformed)
      answer(rank, message.seq, result);
    else
      repeat_last_verdict(rank);
  }

  void advance() {
    const int64_t round = pipeline_.seq_due(0);
    if (const auto update = pipeline_.advance(workers_.live())) {
      last_update_after_ = clock().now() - started_at_.value_or(clock().now());
      host_->stepped(*update, last_update_after_, pipeline_.model());
    }
    if (const auto& reason = pipeline_.divergence())
      fail(*reason);
    else if (pipeline_.is_complete())
      stop_workers({});
    else if (pipeline_.seq_due(0) != round)
      hand_out_to_all();
  }

  /// Sends a worker the model, if it has a gradient to compute and has not been asked for it yet.
  void hand_out(int rank) {
    const int64_t seq = pipeline_.seq_due(rank);
    if (phase_ != phase::training || !workers_.is_live(rank) || seq <= sent_seq_.at(rank) ||
        seq <= pipeline_.records().at(rank).last_seq)
      return;
    sent_seq_.at(rank) = seq;
    out_.send(member::worker(rank),
              model{.seq = seq, .version = pipeline_.version(), .values = pipeline_.model()});
  }

  void hand_out_to_all() {
    for (int rank = 0; rank < workers_.size(); ++rank)
      hand_out(rank);
  }

  void repeat_last_verdict(int rank) {
    const auto& record = pipeline_.records().at(rank);
    answer(rank, record.last_seq, record.last_outcome);
  }

  void answer(int rank, int64_t seq, outcome result) {
    out_.send(member::worker(rank),
              verdict{.seq = seq, .result = result, .model_seq = sent_seq_.at(rank)});
  }

  outlet out_;
  std::shared_ptr<observer> host_;
  pace beat_;
  roster workers_;
  std::vector<int64_t> sent_seq_; ///< Of the last model sent to each worker.
  pipeline pipeline_;
  std::map<int, push> held_; ///< Pushes that arrived during a pause, one for each worker.
  phase phase_ = phase::gathering;
  int64_t ticks_in_phase_ = 0;
  std::optional<caf::actor_clock::time_point> started_at_;
  duration last_update_after_{};
  ending end_;
};

} // namespace

server_actor spawn_server(caf::actor_system& system, server_setup setup) {
  return system.spawn<server>(std::move(setup));
}

} // namespace starling
