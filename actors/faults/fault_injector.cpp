#include <utility>

#include <starling/actors/faults/active_faults.hpp>
#include <starling/actors/faults/fault_injector.hpp>
#include <starling/actors/faults/throttle.hpp>

namespace starling {
namespace {

class fault_injector : public state_machine {
  using enum fault_kind;
  using fault_ptr = active_faults::fault_ptr;
  using fault_list = std::span<const fault_ptr>;

public:
  explicit fault_injector(injector_setup setup)
      : setup_(std::move(setup)),
        active_(setup_.self, {setup_.known.seed, "faults of " + to_string(setup_.self)}),
        uplink_(make_throttle([this](packet message) { send_on(std::move(message)); })),
        downlink_(make_throttle([this](packet message) { arrive(std::move(message)); })) {}

  effects step(input next, duration now) override {
    now_ = now;
    try {
      take(std::move(next));
      while (!timers_.empty() && timers_.begin()->first <= now)
        timers_.extract(timers_.begin()).mapped()();
    } catch (const std::exception& failure) { // Such as from an attack that is an application's.
      report_end({.status = run_status::failed, .reason = failure.what()});
    } catch (...) {
      report_end({.status = run_status::failed, .reason = "its attack has thrown"});
    }
    return std::exchange(pending_, {});
  }

private:
  void take(input next) {
    if (const auto* message = std::get_if<packet>(&next))
      pass_through(downlink_, *message);
    else if (auto* result = std::get_if<contribution>(&next))
      take(std::move(*result));
    else if (const auto* order = std::get_if<halt>(&next))
      take(*order);
    else if (std::holds_alternative<tick>(next))
      count_tick();
    else if (!std::holds_alternative<wake_up>(next))
      feed(std::move(next));
  }

  /// An action never runs inside another, not even after no time.
  void after(duration pause, std::function<void()> action) {
    timers_.emplace(now_ + pause, std::move(action));
    if (pause > duration{})
      pending_.wake_ups.push_back(now_ + pause);
  }

  // -- When faults begin and end ------------------------------------------------------------------

  /// Splits the faults for which `is_due` off the front of `pending`.
  template <class Predicate>
  static fault_list take_due(fault_list& pending, Predicate is_due) {
    const fault_list due(pending.begin(), std::ranges::find_if_not(pending, is_due));
    pending = pending.subspan(due.size());
    return due;
  }

  void begin_all(fault_list due) {
    for (const auto& next : due)
      begin(next);
  }

  /// One timer at a time, or thousands of members would each hold one for every fault.
  void await_next_timed_fault() {
    if (by_time_.empty())
      return;
    const auto at = by_time_.front()->at.value();
    after(std::max(first_model_at_.value() + at - now_, duration{}), [this, at] {
      const auto due = take_due(by_time_, [&](const fault_ptr& next) { return next->at <= at; });
      await_next_timed_fault();
      begin_all(due);
    });
  }

  /// The injector learns the run's step from the models and copies that pass it, or from a peer's
  /// assignments. A fault's `at` counts from the first of those.
  void note_step_of(const packet& message) {
    if (const auto* passing = std::get_if<model>(&message))
      note_step(passing->version);
    else if (const auto* copy = std::get_if<backup_copy>(&message))
      note_step(copy->state.number("step"));
  }

  void note_step(int64_t step) {
    step_ = step;
    if (!first_model_at_) {
      first_model_at_ = now_;
      await_next_timed_fault();
    }
    begin_all(take_due(by_step_, [&](const fault_ptr& next) { return next->at_step <= step_; }));
  }

  void begin(const fault_ptr& next) {
    if (has_ended_)
      return;
    active_.begin(next, now_);
    announce(event_kind::fault, *next,
             "has a planned fault: " + name_of(next->kind) +
                 (next->kind == fault_kind::attack ? " by " + next->lie.name() : "") +
                 (next->lasts ? ", for " + config::to_string(*next->lasts) : ""));
    adjust();
    if (next->lasts)
      after(*next->lasts, [this, next] { end(next); });
    else if (next->kind == crash || next->kind == freeze)
      report_end(
          setup_.self.kind == role::worker
              ? ending{}
              : ending{run_status::failed,
                       to_string(setup_.self) + " is gone for good, as " + next->table +
                           " plans; give that fault a `duration`, or remove it and --resume"});
  }

  void end(const fault_ptr& over) {
    if (!active_.end(over) || has_ended_)
      return;
    announce(event_kind::recovered, *over, "is past its planned fault: " + name_of(over->kind));
    adjust();
  }

  void announce(event_kind kind, const fault& planned, std::string text) {
    setup_.host->happened(
        {.kind = kind,
         .subject = setup_.self,
         .text = std::move(text),
         .planned = planned_fault{
             planned.kind, {step_, now_ - first_model_at_.value_or(now_)}, planned.lasts}});
  }

  /// Brings the member and its link in line with the faults that are active.
  void adjust() {
    uplink_.set_rate(active_.bytes_per_second());
    downlink_.set_rate(active_.bytes_per_second());
    if (const auto plan = active_.attack(); !plan)
      liar_.reset();
    else if (!liar_ || &liar_->plan() != plan.get())
      liar_.emplace(plan, setup_.known, setup_.helper);
    if (active_.has(crash)) {
      kill_member();
    } else if (!member_ && !has_ended_) {
      member_ = setup_.make_member();
      feed_after({}, tick{});
    }
    if (active_.has(freeze))
      return;
    while (auto next = unread_.take())
      after({}, [this, message = std::move(next->message)] { arrive(message); });
    for (auto& next : std::exchange(unread_inputs_, {}))
      feed_after({}, std::move(next));
  }

  // -- The member ---------------------------------------------------------------------------------

  void kill_member() {
    member_.reset();
    ++generation_;
    unread_ = {};
    unread_inputs_.clear();
  }

  /// A frozen member misses its ticks, and gets the other inputs when it thaws.
  void feed_after(duration pause, input next) {
    after(pause, [this, next = std::move(next), generation = generation_] {
      if (generation != generation_)
        return;
      if (!active_.has(freeze))
        feed(next);
      else if (!std::holds_alternative<tick>(next))
        unread_inputs_.push_back(next);
    });
  }

  void feed(input next) {
    if (!member_)
      return;
    auto [messages, assignments, wake_ups, result] = member_->step(std::move(next), now_);
    // A fault may begin at any of these effects. A crash then takes the rest with it.
    const int generation = generation_;
    for (const auto& message : messages)
      if (generation == generation_)
        give_out(message);
    for (auto& work : assignments)
      if (generation == generation_)
        give_out(std::move(work));
    if (generation != generation_)
      return;
    for (const auto time : wake_ups)
      feed_after(std::max(time - now_, duration{}), wake_up{});
    has_ended_ |= result.has_value();
    if (result && !std::exchange(has_reported_, true))
      pending_.result = std::move(result);
  }

  void count_tick() {
    if (std::exchange(is_started_, true)) {
      feed_after({}, tick{});
      return;
    }
    begin_all(from_start_);
    adjust();
  }

  void take(const halt& order) {
    active_.end_all(freeze);
    from_start_ = by_time_ = by_step_ = {};
    if (member_)
      feed(order);
    else
      report_end(order.end);
  }

  /// Gives the result for a member that cannot.
  void report_end(ending end) {
    kill_member();
    has_ended_ = true;
    if (!std::exchange(has_reported_, true))
      pending_.result = {.end = std::move(end), .rank = setup_.self.rank, .is_spare = true};
  }

  // -- Its trainer --------------------------------------------------------------------------------

  void give_out(assignment work) {
    if (setup_.self.kind == role::peer) {
      if (first_model_.empty() && may_lie_)
        first_model_ = work.values.parameters;
      note_step(work.step);
    }
    pending_.assignments.push_back(liar_ ? liar_->corrupt(std::move(work)) : std::move(work));
  }

  void take(contribution result) {
    if (auto another = liar_ ? liar_->study(result) : std::nullopt) {
      pending_.assignments.push_back(std::move(*another));
      return;
    }
    const auto extra = std::chrono::duration_cast<duration>((active_.slowdown() - 1) * result.took);
    feed_after(active_.while_slow(extra, now_), std::move(result));
  }

  // -- Its messages -------------------------------------------------------------------------------

  throttle make_throttle(std::function<void(packet)> deliver) {
    return {active_faults::unlimited,
            {.tick = setup_.timing.tick,
             .now = [this] { return now_; },
             .after = std::bind_front(&fault_injector::after, this),
             .begin = [](throttle::item& /*next*/) {},
             .end =
                 [this, deliver = std::move(deliver)](throttle::item next) {
                   const auto pause = active_.delay_of(head_of(next.message));
                   after(pause, [deliver, message = std::move(next.message)] { deliver(message); });
                 }}};
  }

  void pass_through(throttle& line, const packet& message) {
    const auto& head = head_of(message);
    int copies = active_.draw_copies(head);
    if (copies == 0)
      return;
    // A farewell that waited would be lost with its process, and must not pass the last score.
    if (head.from == setup_.self &&
        (std::holds_alternative<leave>(message) || std::holds_alternative<user_metrics>(message)))
      send_on(message);
    else
      while (copies-- > 0)
        line.add(head.from == setup_.self ? head.to : head.from, {message});
  }

  void give_out(const packet& message) {
    // From its farewell on, a member is spared: a restart would begin the run again.
    has_ended_ |= std::holds_alternative<stop>(message) || std::holds_alternative<leave>(message);
    pass_through(uplink_, message);
    note_step_of(message);
  }

  void send_on(packet message) {
    if (const auto* served = std::get_if<model>(&message);
        served && first_model_.empty() && may_lie_)
      first_model_ = served->values.parameters;
    if (auto sent = liar_ ? liar_->distort(std::move(message), first_model_) : std::move(message))
      pending_.messages.push_back(std::move(*sent));
  }

  bool is_decisive(const stop& order) {
    stoppers_.insert(order.head.from);
    return std::ssize(stoppers_) > setup_.lying_servers;
  }

  void arrive(packet message) {
    if (member_ && !active_.has(freeze))
      note_step_of(message);
    if (liar_)
      liar_->overhear(message);
    const auto* order = std::get_if<stop>(&message);
    if (order != nullptr && (!member_ || active_.has(freeze)) && is_decisive(*order))
      report_end({.status = order->status, .reason = order->reason});
    else if (active_.has(freeze))
      unread_.add({std::move(message)});
    else
      feed(std::move(message));
  }

  injector_setup setup_;
  active_faults active_;
  // The faults that have yet to begin.
  fault_list from_start_ = setup_.faults->from_start;
  fault_list by_time_ = setup_.faults->by_time;
  fault_list by_step_ = setup_.faults->by_step;
  throttle uplink_;
  throttle downlink_;
  bool may_lie_ = setup_.faults->counts.contains(fault_kind::attack);
  std::optional<liar> liar_;
  tensor first_model_;
  std::set<member> stoppers_;

  std::unique_ptr<state_machine> member_;
  int generation_ = 0; ///< Rises with each crash, which cancels the inputs that were waiting.
  message_queue unread_;
  std::vector<input> unread_inputs_;

  duration now_{};
  std::multimap<duration, std::function<void()>> timers_;
  effects pending_;
  std::optional<duration> first_model_at_;
  int64_t step_ = 0;
  bool is_started_ = false;
  bool has_ended_ = false; ///< No more faults begin or end.
  bool has_reported_ = false;
};

} // namespace

std::unique_ptr<state_machine> make_fault_injector(injector_setup setup) {
  return std::make_unique<fault_injector>(std::move(setup));
}

} // namespace starling
