#include <utility>

#include <fmt/format.h>

#include <starling/actors/peer/collection.hpp>
#include <starling/actors/peer/mixer.hpp>
#include <starling/actors/peer/peer.hpp>
#include <starling/actors/peer/run_judgement.hpp>
#include <starling/actors/peer/state_exchange.hpp>
#include <starling/actors/protocol/former_members.hpp>
#include <starling/actors/protocol/lifecycle.hpp>

namespace starling {
namespace {

using namespace gossip;

peer_model first_model_of(peer_setup& setup) {
  peer_model own(setup.training.optimizer, setup.filter, setup.training.steps,
                 std::move(setup.start), setup.training.parts);
  own.is_mixing = setup.gossip->is_enabled;
  if (const auto saved = std::exchange(setup.resume_from, std::nullopt))
    own.restore(*saved);
  return own;
}

std::unique_ptr<mixer> make_mixer(const mixer::references& to) {
  const auto algorithm = to.setup.gossip->algorithm;
  if (algorithm == config::gossip_kind::adpsgd)
    return make_pairwise_mixer(to);
  return algorithm == config::gossip_kind::learn ? make_all_to_all_mixer(to)
                                                 : make_lockstep_mixer(to);
}

/// Takes a peer through the phases of a run. The mixer does the training.
class peer : public lifecycle {
public:
  explicit peer(peer_setup setup) : lifecycle(setup.own, setup.host), setup_(std::move(setup)) {}

private:
  // -- Members ------------------------------------------------------------------------------------

  // Any peer may write to the collector, or look for the next live rank.
  bool admit(const packet& message) override {
    const auto from = head_of(message).from;
    if (from.kind != role::peer || from.rank < 0 || from == comm_.self() ||
        (from.rank >= keys_.graph.size() && !keys_.open) || admitted_.is_evicted(from))
      return false;
    if (!std::holds_alternative<beacon>(message))
      return true;
    if (neighbours_.has_use_for(from.rank))
      neighbours_.watch(from.rank);
    return neighbours_.has_use_for(from.rank);
  }

  void forget(int rank) {
    neighbours_.unwatch(rank);
    comm_.forget(member::peer(rank));
    copying_.forget(rank);
    reports_.forget(rank);
  }

  void review_members() {
    for (const auto who : admitted_.take_evicted()) {
      if (who == comm_.self()) {
        fail(registrar::eviction_notice);
      } else if (comm_.members().contains(who)) {
        comm_.members().depart(who, presence::left);
        on_change({.who = who, .now = presence::left});
        host_->happened({event_kind::evicted, who, "is evicted"});
      }
    }
    admitted_.review(comm_.self().rank == 0 && current() < phase::draining);
    // The peers that report to the collector at the end must stay those that it knows.
    if (current() >= phase::reported)
      return;
    for (const int rank : neighbours_.follow_directory()) {
      reports_.forget(rank);
      if (!neighbours_.all().contains(rank))
        forget(rank);
    }
  }

  void on_change(const view_change& change) override {
    if (change.has_restarted) {
      reports_.note_restart(change.who.rank);
      exchange_.note_restart(change.who);
    }
    if (change.now == presence::absent)
      return;
    neighbours_.note(change);
    copying_.note(change);
    if (change.now == presence::live) {
      admitted_.meet(change.who);
      neighbours_.directory().meet(change.who);
    }
    if (!takes_part())
      return;
    mixer_->note(change);
    if (change.now == presence::lost)
      host_->happened(comm_.loss_of(change.who));
    else if (change.now == presence::live && neighbours_[change.who.rank].is_in_graph)
      host_->happened({event_kind::joined, change.who, "joined"});
  }

  void note_departure(member who, const std::string& reason, bool is_trouble) {
    const auto state = neighbours_.state(who.rank);
    on_change({.who = who, .now = state});
    if (takes_part() && state == presence::left)
      host_->happened({event_kind::left, who, "left: " + reason, is_trouble});
  }

  // -- Messages -----------------------------------------------------------------------------------

  void on_message(packet& message) override {
    std::visit([this](auto& typed) { this->on(std::move(typed)); }, message);
  }

  void on_repeat(const packet& transfer) override {
    own_.counters.duplicate += std::holds_alternative<peer_values>(transfer) ? 1 : 0;
  }

  void on(const beacon& message) {
    if (neighbours_.hear(message))
      note_departure(message.head.from, "its loop has ended", false);
  }

  void on(const leave& message) {
    unstopped_.erase(message.head.from.rank);
    if (neighbours_.hear(message))
      note_departure(message.head.from, config::printable(message.reason, 300), true);
  }

  void on(peer_values message) { neighbours_.hear(std::move(message)); }
  void on(peer_report message) { reports_.hear(std::move(message), now()); }
  void on(const admissions_copy& message) { admitted_.hear(message); }

  void on(const peer_list& message) { neighbours_.directory().hear(message); }

  void on(const roll_call& message) { reports_.hear(message); }

  void on(const state_request& message) {
    exchange_.hear(message);
    if (current() == phase::stopping && !keys_.distrusts())
      enter(phase::stopping); // The asker gets the whole time limit to fetch the result.
  }

  void on(const state_reply& message) {
    exchange_.hear(message);
    if (current() == phase::reported && exchange_.has_result())
      obey(message.head.from);
  }

  // Only its collector can dismiss a peer, and only once the peer has reported.
  void on(const stop& message) {
    const auto from = message.head.from;
    if (current() != phase::reported || from.rank != reports_.collector())
      return;
    if (message.status == run_status::failed)
      run_end_ = ending_of(message);
    if (own_end().status != run_status::finished || exchange_.fetch_result(from.rank))
      obey(from);
  }

  /// Any other message is the mixer's.
  template <class Message>
  void on(const Message& message) {
    const auto from = message.head.from;
    if (takes_part() && comm_.members().is_live(from))
      mixer_->hear(message);
    else if constexpr (std::is_same_v<Message, invitation>)
      if (!message.is_declined)
        comm_.send(from, invitation{.id = message.id, .is_declined = true});
  }

  // -- Other inputs -------------------------------------------------------------------------------

  void on_local(input& next) override {
    if (const auto* result = std::get_if<contribution>(&next)) {
      take(*result);
    } else if (auto* record = std::get_if<metrics_record>(&next)) {
      exchange_.pass_on(std::move(*record));
    } else if (const auto* order = std::get_if<halt>(&next)) {
      take(*order);
    } else if (const auto* rate = std::get_if<lr_order>(&next)) {
      take(*rate);
    } else if (const auto* mixing = std::get_if<gossip_order>(&next)) {
      own_.is_mixing = mixing->is_on;
      had_gossip_off_ |= !mixing->is_on;
    } else if (auto* request = std::get_if<admission_order>(&next)) {
      admitted_.take(std::move(*request));
    } else if (std::holds_alternative<checkpoint_now>(next)) {
      checkpoint_if_sound();
    }
  }

  void take(const contribution& result) {
    if (current() != phase::training || !trainer_.accept(result))
      return;
    own_.age += worth_of_step();
    mixer_->take(own_.accept(result));
  }

  /// How far one gradient of each peer takes the run, in steps.
  double worth_of_step() const {
    const double share = static_cast<double>(neighbours_.ranks().size()) / keys_.graph.size();
    return neighbours_.attendance() * (keys_.open && keys_.open->counts_data ? share : 1);
  }

  void take(lr_order order) {
    if (const auto reason = objection_to_lr(order.lr, setup_.training.parts))
      host_->happened({event_kind::refused, comm_.self(), *reason, true});
    else
      own_.fixed_lr = order.lr;
  }

  void take(const halt& order) {
    const auto& end = order.end;
    // If the whole run is being stopped, the peers merge their models as they do at its end.
    if (end.status != run_status::finished && !end.has_quit && !order.spares_workers &&
        !interruption_ && current() > phase::waiting && current() < phase::stopping) {
      checkpoint_if_sound();
      interruption_ = end;
      submit_final_report();
    } else if (!end.has_quit || end.status != run_status::finished || current() == phase::waiting) {
      depart(end);
    } else if (current() == phase::training) {
      has_retired_ = true;
      enter(phase::draining);
    }
  }

  void on_tick() override {
    if (keys_.open)
      for (const auto who : former_.take_overdue(comm_, role::peer, keys_.open->listed))
        if (!std::ranges::binary_search(neighbours_.ranks(), who.rank))
          forget(who.rank);
    neighbours_.tick();
    copying_.tick();
    reports_.tick();
    if (current() == phase::waiting && is_time_to_tell_of_wait())
      host_->happened(
          {event_kind::waiting, comm_.self(), "is waiting for " + neighbours_.missing()});
    if (takes_part())
      mixer_->tick();
    for (const int rank : unstopped_)
      comm_.send(member::peer(rank), final_word());
    if (host_->is_watched())
      report_status();
  }

  // -- Phases -------------------------------------------------------------------------------------

  bool takes_part() const { return current() != phase::waiting && !has_retired_ && !interruption_; }

  beacon::stage stage() const {
    if (current() == phase::waiting)
      return beacon::stage::waiting;
    if (has_retired_)
      return beacon::stage::retired;
    // Neighbours would take `done` for the end of the run.
    return current() == phase::training || interruption_ ? beacon::stage::training
                                                         : beacon::stage::done;
  }

  void review() override {
    using enum catch_up::occasion;
    review_members();
    if (current() == phase::ended)
      return;
    if (current() == phase::waiting) {
      copying_.advance(start);
      review_start();
    } else if (copying_.advance(takes_part() && current() < phase::reported ? training : none)) {
      mixer_->note_copy();
    }
    if (takes_part() && current() != phase::ended)
      review_training();
    reports_.advance(now());
    trainer_.note_collector(reports_.collector());
    if (current() > phase::training && current() != phase::ended)
      review_end();
    if (current() != phase::ended)
      neighbours_.speak({.phase = stage(),
                         .step = own_.step,
                         .age = own_.age,
                         .model_request = copying_.request(),
                         .lacks_first_values = exchange_.lacks_first_weights()});
  }

  void review_start() {
    const bool is_patient =
        setup_.waits_for_peers && neighbours_.directory().is_listed(comm_.self().rank);
    const auto limit = is_patient ? duration::max() : comm_.timing().join_timeout;
    if (keys_.algorithm != config::gossip_kind::adpsgd && !copying_.wants_model() &&
        !copying_.has_given_up())
      own_.skip_to(neighbours_.vouched(&beacon::anchor));
    const bool is_ready = neighbours_.is_ready(comm_.age() > 2, setup_.founders) &&
                          !exchange_.expects_first_weights();
    // Alone, or unaware of a run that is under way, the peer would only train a model of its own.
    const auto may_go_without = [&] {
      return !neighbours_.partners().empty() &&
             std::ranges::none_of(neighbours_.all(),
                                  [](const auto& item) { return item.second.said.is_late; });
    };
    if (!copying_.wants_model() && (is_ready || (has_lasted(limit) && may_go_without()))) {
      exchange_.do_without_first_weights();
      neighbours_.anchor_all(own_.step);
      host_->happened({event_kind::started, comm_.self(),
                       is_ready ? "started" : "started without " + neighbours_.missing(),
                       !is_ready});
      enter(phase::training);
      mixer_->begin();
    } else if (has_lasted(limit)) {
      fail(
          fmt::format("waited {} for {}; start the missing nodes sooner, check their addresses, or "
                      "raise network.join_timeout",
                      config::to_string(limit),
                      copying_.wants_model() ? "a model to copy" : neighbours_.missing()));
    }
  }

  void review_training() {
    if (now() >= next_nudge_) {
      comm_.nudge();
      mixer_->nudge();
      const duration shortest = std::chrono::milliseconds(5);
      next_nudge_ = now() + keys_.resend_interval.value_or(std::min(
                                std::max(trainer_.step_time(), shortest), comm_.timing().tick));
    }
    mixer_->advance();
    if (const auto& reason = own_.divergence()) {
      on_failure(*reason);
      return;
    }
    note_progress();
    if (current() == phase::training && mixer_->is_done())
      enter(phase::draining);
    const auto due = std::min(next_nudge_, mixer_->alarm().value_or(next_nudge_));
    if (alarm_at_ <= now() || due < alarm_at_)
      wake_at(alarm_at_ = due);
  }

  void note_progress() {
    const int64_t step = own_.step;
    const int64_t before = std::exchange(last_step_, step);
    if (before == step)
      return;
    const int64_t every = setup_.eval_every;
    const bool is_last = step == own_.steps();
    if (!is_last && step / every > before / every && !copying_.wants_model() &&
        reports_.has_room_for_measurement())
      reports_.submit(report(step / every * every), now());
    // A peer that has only followed the others so far has no loss to tell of.
    if (own_.counters.steps == 0 && !is_last)
      return;
    const update_record update{.rank = comm_.self().rank,
                               .step = step,
                               .examples = own_.counters.examples * std::ssize(neighbours_.ranks()),
                               .loss = own_.last_loss(),
                               .lr = own_.lr()};
    if (host_->stepped(update, own_.values) && !is_last)
      checkpoint();
  }

  // -- The end ------------------------------------------------------------------------------------

  /// For a peer that has taken part in the merge.
  ending own_end() const { return interruption_.value_or(run_end_); }
  stop final_word() const { return {.status = run_end_.status, .reason = run_end_.reason}; }

  void review_end() {
    const auto& timing = comm_.timing();
    if (current() == phase::draining && (has_retired_ || is_drained() || has_lasted(keys_.timeout)))
      submit_final_report();
    if (auto reports = current() == phase::reported ? reports_.final_reports() : std::nullopt)
      stop_others(std::move(*reports));
    const bool is_forgotten = !reports_.is_concluding() && keys_.distrusts() && !has_retired_ &&
                              has_lasted(2 * timing.join_timeout);
    const bool has_said_farewell = exchange_.awaits_score()
                                       ? has_lasted(timing.join_timeout)
                                       : unstopped_.empty() || has_lasted(timing.timeout);
    if ((current() == phase::reported && (is_forgotten || reports_.is_stop_unanswered())) ||
        (current() == phase::stopping && has_said_farewell))
      depart(own_end());
  }

  bool is_drained() const {
    return mixer_->is_settled() && !copying_.wants_model() &&
           std::ranges::all_of(neighbours_.all(), [&](const auto& item) {
             return neighbours_.state(item.first) != presence::live ||
                    neighbours_.unused_by(item.first) == 0;
           });
  }

  void submit_final_report() {
    enter(phase::reported);
    reports_.submit(report(peer_report::final_mark), now());
    reports_.advance(now());
  }

  /// For the collector.
  void stop_others(std::map<int, peer_report> reports) {
    enter(phase::stopping);
    collected_ = std::move(reports);
    if (!interruption_)
      run_end_ = judge_run(collected_, static_cast<int>(neighbours_.ranks().size()), *host_);
    if (own_end().status == run_status::finished)
      exchange_.offer_result(collected_);
    // Peers that have finished and were not told to stop go on to the next collector.
    for (const auto& [rank, theirs] : collected_)
      if (rank != comm_.self().rank && !neighbours_.has_vanished(rank) &&
          (!interruption_ || theirs.is_interrupted) && unstopped_.insert(rank).second)
        comm_.send(member::peer(rank), final_word());
  }

  void obey(member collector) {
    is_dismissed_ = true;
    comm_.send(collector, depart(own_end()));
  }

  void fail(const std::string& reason) {
    depart({.status = run_status::failed,
            .reason = reason,
            .has_diverged = own_.divergence().has_value()},
           to_string(comm_.self()) + ": ");
  }

  void on_failure(const std::string& reason) override {
    is_sound_ = false;
    fail(reason);
  }

  /// Only the host gets the `prefix` of the reason: neighbours know who has sent the farewell.
  leave depart(ending end, std::string prefix = {}) {
    const bool has_result = current() == phase::stopping;
    if (has_result)
      std::tie(end, prefix) = std::pair(own_end(), "");
    // A verdict is the collector's to tell. To its neighbours, this peer has simply finished.
    const auto told = run_end_.status == run_status::failed ? ending{} : end;
    leave farewell{.status = told.status, .reason = told.reason_or_status()};
    comm_.send_to_all(role::peer, farewell);
    if (!interruption_) // An interruption has taken a checkpoint already.
      checkpoint_if_sound();
    end.reason.insert(0, prefix);
    run_result result{
        .end = end,
        .rank = comm_.self().rank,
        .is_spare = is_dismissed_ || (end.status == run_status::finished && !has_result),
        .is_backup = !has_result,
        .steps = own_.step,
        .peers = has_result ? std::move(collected_)
                            : std::map<int, peer_report>{{comm_.self().rank, report(0)}}};
    for (const int rank : neighbours_.ranks())
      result.states[rank] = last_state_of(rank);
    for (const auto& [rank, theirs] : result.peers)
      result.states[rank] = presence::finished;
    finish(std::move(result), farewell);
    return farewell;
  }

  presence last_state_of(int rank) const {
    if (neighbours_.all().contains(rank) &&
        comm_.detector().incarnation_of(member::peer(rank)) == 0)
      return presence::absent;
    return neighbours_.state(rank) == presence::left ? presence::left : presence::lost;
  }

  // -- Reporting ----------------------------------------------------------------------------------

  void count_bytes() {
    own_.counters.bytes = resumed_.bytes + static_cast<int64_t>(comm_.bytes_sent());
    own_.counters.liveness_bytes =
        resumed_.liveness_bytes + static_cast<int64_t>(comm_.liveness_bytes());
  }

  void report_status() {
    count_bytes();
    const auto& counters = own_.counters;
    host_->reported({.own = {.who = comm_.self(),
                             .state = phase_name(),
                             .steps = counters.steps,
                             .bytes = counters.bytes,
                             .rejected = counters.non_finite + counters.malformed,
                             .computing = trainer_.total_time(),
                             .step_time = trainer_.step_time()},
                     .others = comm_.status_of_others(),
                     .step = own_.step,
                     .is_mixing = own_.is_mixing});
  }

  peer_report report(int64_t mark) {
    count_bytes();
    return {.head = {.from = comm_.self()},
            .mark = mark,
            .step = own_.step,
            .values = own_.values,
            .weight = own_.weight,
            .loss = own_.take_loss(),
            .counters = own_.counters,
            .has_retired = has_retired_,
            .is_interrupted = interruption_.has_value(),
            .had_gossip_off = had_gossip_off_,
            .age = own_.age,
            .buffers_age = own_.buffers_age};
  }

  void checkpoint() {
    count_bytes();
    trainer_.note_checkpoint();
    auto state = own_.save();
    host_->stamp(comm_.self().rank, state);
    host_->checkpointed(comm_.self(), std::move(state));
  }

  void checkpoint_if_sound() {
    if (is_sound_ && own_.step > 0)
      checkpoint();
  }

  peer_setup setup_;
  const settings& keys_ = *setup_.gossip;
  peer_model own_ = first_model_of(setup_);
  neighbourhood neighbours_{keys_, comm_};
  int listed_ = keys_.open ? keys_.open->listed : keys_.graph.size();
  // A peer that lies could evict anyone, so there an operator must reach each peer.
  registrar admitted_{setup_.admission, comm_, keys_.distrusts() ? 0 : listed_};
  former_members former_;
  peer_trainer trainer_{setup_, own_, comm_, own_trainer()};
  catch_up copying_{keys_, own_, neighbours_, comm_, *host_};
  std::unique_ptr<mixer> mixer_ =
      make_mixer({setup_, own_, neighbours_, copying_, trainer_, comm_, now()});
  collection reports_{setup_, own_, neighbours_, trainer_, comm_};
  peer_state_exchange exchange_{setup_, own_, trainer_, comm_};

  bool has_retired_ = false;
  bool had_gossip_off_ = !own_.is_mixing;
  std::optional<ending> interruption_; ///< Once the peer has been told to stop, and merges first.
  ending run_end_;                     ///< On the whole run, from the collector.
  bool is_dismissed_ = false;          ///< By the collector, which has the result.
  bool is_sound_ = true; ///< False after a failure, which may have left an update half done.
  int64_t last_step_ = own_.step;
  peer_counters resumed_ = own_.counters;
  duration next_nudge_{};
  duration alarm_at_{};
  std::map<int, peer_report> collected_;
  std::set<int> unstopped_;
};

} // namespace

std::unique_ptr<state_machine> make_peer(peer_setup setup) {
  return std::make_unique<peer>(std::move(setup));
}

} // namespace starling
