#include <caf/actor_system.hpp>
#include <caf/event_based_actor.hpp>
#include <caf/send.hpp>

#include <starling/actors/faults/active_faults.hpp>
#include <starling/actors/faults/fault_injector.hpp>
#include <starling/actors/faults/throttle.hpp>

namespace starling {
namespace {

struct deferred {
  std::function<void()> action;
};

struct outbound {
  packet message;
  int generation;
};

} // namespace
} // namespace starling

CAF_ALLOW_UNSAFE_MESSAGE_TYPE(starling::deferred)
CAF_ALLOW_UNSAFE_MESSAGE_TYPE(starling::outbound)
CAF_ALLOW_UNSAFE_MESSAGE_TYPE(starling::assignment)

namespace starling {
namespace {

using enum fault_kind;

/// The inner actor's link and trainer.
class injector_port : public link, public trainer {
public:
  injector_port(caf::actor_addr injector, int generation)
      : injector_(std::move(injector)), generation_(generation) {}

  void carry(packet message) override {
    caf::anon_send(caf::actor_cast<caf::actor>(injector_),
                   outbound{std::move(message), generation_});
  }

  void assign(assignment work) override {
    caf::anon_send(caf::actor_cast<caf::actor>(injector_), std::move(work));
  }

private:
  caf::actor_addr injector_;
  int generation_;
};

class fault_injector : public caf::event_based_actor {
public:
  fault_injector(caf::actor_config& config, injector_setup setup)
      : caf::event_based_actor(config),
        setup_(std::move(setup)),
        active_(setup_.self, {setup_.known.seed, "faults of " + to_string(setup_.self)}),
        uplink_(make_throttle([this](packet message) { send_on(std::move(message)); })),
        downlink_(make_throttle([this](packet message) { arrive(std::move(message)); })) {}

  void on_exit() override { kill_inner(); }

protected:
  caf::behavior make_behavior() override {
    // Such as from an attack that an application has registered. CAF would end this actor unheard.
    set_exception_handler([this](const std::exception_ptr& thrown) {
      try {
        std::rethrow_exception(thrown);
      } catch (const std::exception& failure) {
        report_end({.status = run_status::failed, .reason = failure.what()});
      } catch (...) {
        report_end({.status = run_status::failed, .reason = "its attack has thrown"});
      }
      return caf::make_error(caf::sec::runtime_error);
    });
    const caf::message_handler local{
        [this](assignment& work) { pass_on(std::move(work)); },
        [this](outbound& item) { give_out(item); },
        [this](contribution& result) { take_in(std::move(result)); },
        [this](const halt& order) { on_halt(order); },
        [this](const worker_gone& notice) { caf::anon_send(inner_, notice); },
        [this](const starling::metrics_record& content) { caf::anon_send(inner_, content); },
        [this](set_learning_rate order) { caf::anon_send(inner_, order); },
        [this](set_gossip order) { caf::anon_send(inner_, order); },
        [this](checkpoint_now order) { caf::anon_send(inner_, order); },
        [this](const mailbox_token& token) { caf::anon_send(inner_, token); },
        [this](tick) { on_tick(); },
        [](caf::flush_atom) { return caf::ok_atom::value; },
        [](const deferred& due) { due.action(); },
    };
    return local.or_else(protocol_handler(static_cast<packet*>(nullptr)));
  }

private:
  using fault_ptr = active_faults::fault_ptr;
  using fault_list = std::span<const fault_ptr>;

  duration now() { return clock().now().time_since_epoch(); }

  template <class... Messages>
  caf::message_handler protocol_handler(std::variant<Messages...>* /*types*/) {
    return {[this](Messages& message) { take_in(packet(std::move(message))); }...};
  }

  // -- When faults begin and end ------------------------------------------------------------------

  void after(duration pause, std::function<void()> action) {
    delayed_send(this, pause, deferred{std::move(action)});
  }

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

  /// One timer at a time, or thousands of actors would each hold one for every fault.
  void await_next_timed_fault() {
    if (by_time_.empty())
      return;
    const auto at = by_time_.front()->at.value();
    after(std::max(first_model_at_.value() + at - now(), duration{}), [this, at] {
      const auto due = take_due(by_time_, [&](const fault_ptr& next) { return next->at <= at; });
      await_next_timed_fault();
      begin_all(due);
    });
  }

  /// A model or a replica, in either direction, tells the time and the step. So does a peer's work.
  void note(const packet& message) {
    if (const auto* passing = std::get_if<model>(&message))
      note_step(passing->version);
    else if (const auto* copy = std::get_if<replica>(&message))
      note_step(copy->state.number("step"));
  }

  void note_step(int64_t step) {
    step_ = step;
    if (!first_model_at_) {
      first_model_at_ = now();
      await_next_timed_fault();
    }
    begin_all(take_due(by_step_, [&](const fault_ptr& next) { return next->at_step <= step_; }));
  }

  void begin(const fault_ptr& next) {
    if (has_ended_)
      return;
    active_.begin(next, now());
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
    const auto time = now();
    setup_.host->happened(
        {.kind = kind,
         .subject = setup_.self,
         .text = std::move(text),
         .planned = planned_fault{
             planned.kind, {step_, time - first_model_at_.value_or(time)}, planned.lasts}});
  }

  /// Brings the inner actor and the link in line with the faults that are active.
  void adjust() {
    uplink_.set_rate(active_.bytes_per_second());
    downlink_.set_rate(active_.bytes_per_second());
    adjust_liar();
    if (active_.has(crash))
      kill_inner();
    else if (!inner_ && !has_ended_)
      start_inner();
    if (active_.has(freeze))
      return;
    while (auto next = unread_.take())
      arrive(std::move(next->message));
    if (auto result = std::exchange(unread_result_, std::nullopt))
      caf::anon_send(inner_, std::move(*result));
  }

  void adjust_liar() {
    const auto plan = active_.attack();
    if (!plan)
      liar_.reset();
    else if (!liar_ || &liar_->plan() != plan.get())
      liar_.emplace(plan, setup_.known, setup_.helper);
  }

  // -- The inner actor ----------------------------------------------------------------------------

  void start_inner() {
    try {
      const auto way = std::make_shared<injector_port>(address(), generation_);
      inner_ = setup_.spawn_inner(way, way);
      tick_inner();
    } catch (const std::exception& failure) {
      report_end({.status = run_status::failed, .reason = failure.what()});
    }
  }

  void kill_inner() {
    if (inner_)
      caf::anon_send_exit(std::exchange(inner_, {}), caf::exit_reason::user_shutdown);
    ++generation_;
    unread_ = {};
    unread_result_.reset();
  }

  void on_tick() {
    delayed_send(this, setup_.timing.tick, tick{});
    if (std::exchange(is_started_, true)) {
      tick_inner();
      return;
    }
    begin_all(from_start_);
    adjust();
  }

  void tick_inner() {
    if (!active_.has(freeze))
      caf::anon_send(inner_, tick{.repeats = false});
  }

  void on_halt(const halt& order) {
    active_.end_all(freeze);
    from_start_ = by_time_ = by_step_ = {};
    if (inner_)
      caf::anon_send(inner_, order);
    else
      report_end(order.end);
  }

  /// Reports for an inner actor that cannot.
  void report_end(ending end) {
    kill_inner();
    if (std::exchange(has_ended_, true))
      return;
    if (setup_.self.kind != role::worker)
      setup_.host->concluded({.end = std::move(end), .server = setup_.self.rank, .is_spare = true});
    else
      setup_.host->worker_ended(setup_.self, std::move(end));
  }

  void pass_on(assignment work) {
    if (setup_.self.kind == role::peer) {
      if (first_model_.empty() && may_lie_)
        first_model_ = work.values.parameters;
      note_step(work.step);
    }
    setup_.computer->assign(liar_ ? liar_->corrupt(std::move(work)) : std::move(work));
  }

  void take_in(contribution result) {
    if (auto another = liar_ ? liar_->study(result) : std::nullopt) {
      setup_.computer->assign(std::move(*another));
      return;
    }
    const auto extra = std::chrono::duration_cast<duration>((active_.slowdown() - 1) * result.took);
    after(active_.at_most_until_end_of(slow, extra, now()),
          [this, result, generation = generation_] {
            if (generation != generation_)
              return;
            if (active_.has(freeze))
              unread_result_ = result;
            else
              caf::anon_send(inner_, result);
          });
  }

  // -- Messages -----------------------------------------------------------------------------------

  throttle make_throttle(std::function<void(packet)> deliver) {
    return {active_faults::unlimited,
            [this](duration pause, std::function<void()> action) {
              after(active_.at_most_until_end_of(bandwidth, pause, now()), std::move(action));
            },
            [this, deliver = std::move(deliver)](message_queue::item next, duration takes) {
              takes = active_.at_most_until_end_of(bandwidth, takes, now()) +
                      active_.delay_of(head_of(next.message));
              after(takes, [deliver, message = std::move(next.message)] { deliver(message); });
            }};
  }

  void pass_through(throttle& line, const packet& message) {
    const auto& head = head_of(message);
    int copies = active_.draw_copies(head);
    if (copies == 0)
      return;
    // A farewell that waited would be lost with its process, and must not pass the last score.
    if (head.from == setup_.self && (std::holds_alternative<starling::leave>(message) ||
                                     std::holds_alternative<user_metrics>(message)))
      send_on(message);
    else
      while (copies-- > 0)
        line.add({message});
  }

  void give_out(outbound& item) {
    // A peer has timers of its own, which go on under a freeze.
    if (item.generation != generation_ || (setup_.self.kind == role::peer && active_.has(freeze)))
      return;
    // From its farewell on, an actor is spared: a restart would begin the run again.
    has_ended_ |= std::holds_alternative<stop>(item.message) ||
                  std::holds_alternative<starling::leave>(item.message);
    pass_through(uplink_, item.message);
    note(item.message);
  }

  void send_on(packet message) {
    if (const auto* served = std::get_if<model>(&message);
        served && first_model_.empty() && may_lie_)
      first_model_ = served->values.parameters;
    if (auto sent = liar_ ? liar_->distort(std::move(message), first_model_) : std::move(message))
      setup_.out->carry(std::move(*sent));
  }

  void take_in(const packet& message) { pass_through(downlink_, message); }

  bool is_decisive(const stop& order) {
    stoppers_.insert(order.head.from);
    return std::ssize(stoppers_) > setup_.lying_servers;
  }

  void arrive(packet message) {
    if (inner_ && !active_.has(freeze))
      note(message);
    if (liar_)
      liar_->overhear(message);
    const auto* order = std::get_if<stop>(&message);
    if (order != nullptr && (!inner_ || active_.has(freeze)) && is_decisive(*order))
      report_end({.status = order->status, .reason = order->reason});
    else if (active_.has(freeze))
      unread_.add({std::move(message)});
    else if (inner_)
      deliver(inner_.address(), std::move(message));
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
  caf::actor inner_;
  int generation_ = 0; ///< Rises with each crash, which disowns whatever was under way.
  message_queue unread_;
  std::optional<contribution> unread_result_;
  std::optional<duration> first_model_at_;
  int64_t step_ = 0;
  bool is_started_ = false;
  bool has_ended_ = false;
};

} // namespace

caf::actor spawn_fault_injector(caf::actor_system& system, injector_setup setup) {
  return system.spawn<fault_injector>(std::move(setup));
}

} // namespace starling
