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
  server(caf::actor_config& config, const server_setup& setup, pipeline training, roster workers)
      : server_actor::base(config),
        out_(setup.out),
        host_(setup.host),
        beat_(setup.beat),
        workers_(std::move(workers)),
        offers_(static_cast<size_t>(workers_.size())),
        pipeline_(std::move(training)),
        bytes_down_before_(setup.resume_from ? setup.resume_from->number("bytes_down") : 0) {}

protected:
  behavior_type make_behavior() override {
    return {
        [this](const pull& message) { handle(message); },
        [this](const push& message) { handle(message); },
        [this](const heartbeat& message) { handle(message); },
        [this](const leave& message) { handle(message); },
        [this](tick beat) { guarded([&] { on_tick(beat); }); },
        [this](const halt& order) { guarded([&] { on_halt(order); }); },
        [this](const worker_gone& notice) { guarded([&] { on_gone(notice); }); },
    };
  }

private:
  enum class phase : uint8_t { gathering, training, paused, stopping, ended };

  /// What a worker has been sent.
  struct offer {
    int64_t first_seq = std::numeric_limits<int64_t>::max(); ///< Since it last joined or asked.
    int64_t seq = 0;
    bool lacks_momentum = true; ///< Until a push shows that a model has reached it.
  };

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
      is_sound_ = false;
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
      offers_.at(who.rank) = {};
      if (phase_ == phase::training)
        hand_out(who.rank);
    }
    return news != roster::news::ignored;
  }

  void on(const heartbeat& /*message*/, int /*rank*/) {}

  void on(const leave& message, int rank) {
    if (phase_ == phase::stopping) {
      workers_.dismiss(rank, presence::finished);
      return;
    }
    const bool has_failed = message.status == run_status::failed;
    const auto state = has_failed ? presence::lost : presence::left;
    drop(rank, state, (has_failed ? "is lost: " : "left: ") + config::printable(message.reason));
    workers_.dismiss(rank, state);
  }

  void on_gone(const worker_gone& notice) {
    workers_.rule_out(notice.rank);
    if (workers_.is_live(notice.rank))
      drop(notice.rank, presence::lost, "is lost: " + notice.reason);
    if (workers_.possible() < workers_.needed(has_started_))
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

  void on_tick(tick beat) {
    if (beat.repeats)
      delayed_anon_send(server_actor(this), beat_.tick, beat);
    for (const int rank : workers_.tick())
      drop(rank, presence::lost, "is lost: silent for " + config::to_string(beat_.timeout));
    ++ticks_in_phase_;
    if (phase_ == phase::stopping) {
      tell_live(stop{.status = end_.status, .reason = end_.reason});
      return;
    }
    tell_live(heartbeat{});
    if (phase_ == phase::gathering && ticks_in_phase_ == std::chrono::seconds(5) / beat_.tick + 1)
      announce("waiting", false, "is waiting for " + workers_.missing());
    review(); // A wait that has just come to a good end is not to fail.
    if ((phase_ == phase::gathering || phase_ == phase::paused) &&
        beat_.outlasts(ticks_in_phase_, beat_.join_timeout))
      fail(
          fmt::format("waited {} for {}; start the missing nodes sooner, or raise "
                      "network.join_timeout",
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
    // A resumed run gives all its workers a timeout to come back, but may have lost some before.
    const bool is_under_way =
        has_started_ ||
        (pipeline_.version() > 0 &&
         beat_.outlasts(ticks_in_phase_, std::min(beat_.timeout, beat_.join_timeout)));
    const int needed = workers_.needed(is_under_way);
    const bool enough = workers_.live() >= needed || (is_under_way && pipeline_.is_complete());
    if (phase_ == phase::training && !enough) {
      enter(phase::paused);
      announce("paused", true,
               fmt::format("paused at step {} with {} of {} workers needed; waiting {} for {}",
                           pipeline_.version(), workers_.live(), needed,
                           config::to_string(beat_.join_timeout), workers_.missing()));
    } else if ((phase_ == phase::gathering || phase_ == phase::paused) && enough) {
      const auto* kind = has_started_ ? "resumed" : "started";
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
    has_started_ = true;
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
    if (order.spares_workers) {
      end_ = order.end;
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
    // A worker that was given up as lost may yet read this, and then need not wait for us.
    for (int rank = 0; rank < workers_.size(); ++rank)
      if (workers_.is_live(rank) || workers_.state(rank) == presence::lost)
        out_.send(member::worker(rank), stop{.status = end_.status, .reason = end_.reason});
  }

  uint64_t bytes_down() const { return bytes_down_before_ + out_.bytes_sent(); }

  void checkpoint() {
    auto state = pipeline_.save();
    workers_.save(state);
    state.put("bytes_down", {static_cast<int64_t>(bytes_down())});
    host_->checkpointed(std::move(state));
  }

  void report_result() {
    if (has_started_ && is_sound_ && !pipeline_.divergence() && pipeline_.version() > 0)
      checkpoint();
    enter(phase::ended);
    server_result result{.end = end_,
                         .final_model = pipeline_.model(),
                         .steps = pipeline_.version(),
                         .examples = pipeline_.examples(),
                         .bytes_up = workers_.bytes_sent(),
                         .bytes_down = bytes_down(),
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
        offers_.at(rank) = {};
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
    const bool is_ours = message.server_incarnation == out_.incarnation();
    const bool was_asked_for = is_ours && message.seq <= pipeline_.seq_due(rank);
    // Once a restarted server's version has caught up, work from before it would look fresh.
    auto result = is_ours ? outcome::future : outcome::stale;
    if (was_asked_for)
      result = pipeline_.judge(message, workers_.live());
    else
      pipeline_.count_rejection(rank, result);
    host_->judged({.worker = rank,
                   .seq = message.seq,
                   .staleness = pipeline_.version() - std::max<int64_t>(0, message.version),
                   .result = result});
    if (!is_ours)
      return;
    if (result != outcome::duplicate && message.seq >= offers_.at(rank).first_seq)
      offers_.at(rank).lacks_momentum = false;
    if (result == outcome::non_finite && pipeline_.records().at(rank).rejected.at(result) == 1)
      host_->happened({.kind = "non_finite",
                       .subject = message.head.from,
                       .text = "sent a non-finite gradient; such gradients are counted, not used",
                       .is_trouble = true});
    advance();
    hand_out(rank);
    if (result == outcome::malformed || !was_asked_for)
      answer(rank, message.seq, result);
    else
      repeat_last_verdict(rank);
  }

  void advance() {
    const int64_t round = pipeline_.seq_due(0);
    const auto update = pipeline_.advance(workers_.live());
    if (update && host_->stepped(*update, pipeline_.model()) && !pipeline_.is_complete())
      checkpoint();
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
    const auto& record = pipeline_.records().at(rank);
    auto& sent = offers_.at(rank);
    if (phase_ != phase::training || !workers_.is_live(rank) || seq <= sent.seq ||
        seq <= record.last_seq)
      return;
    sent.first_seq = std::min(sent.first_seq, seq);
    sent.seq = seq;
    out_.send(member::worker(rank),
              model{.seq = seq,
                    .version = pipeline_.version(),
                    .values = pipeline_.model(),
                    .worker_momentum = sent.lacks_momentum ? record.momentum : tensor()});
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
              verdict{.seq = seq, .result = result, .model_seq = offers_.at(rank).seq});
  }

  outlet out_;
  std::shared_ptr<observer> host_;
  pace beat_;
  roster workers_;
  std::vector<offer> offers_;
  pipeline pipeline_;
  uint64_t bytes_down_before_;
  std::map<int, push> held_; ///< Pushes that arrived during a pause, one for each worker.
  phase phase_ = phase::gathering;
  int64_t ticks_in_phase_ = 0;
  bool has_started_ = false;
  bool is_sound_ = true; ///< False after an exception, which may have left an update half done.
  ending end_;
};

} // namespace

server_actor spawn_server(caf::actor_system& system, server_setup setup) {
  pipeline training(setup.training, std::move(setup.start));
  roster workers(setup.training.workers, setup.min_workers, setup.beat);
  if (setup.resume_from) {
    training.restore(*setup.resume_from);
    workers.restore(*setup.resume_from);
  }
  return system.spawn<server>(setup, std::move(training), std::move(workers));
}

} // namespace starling
