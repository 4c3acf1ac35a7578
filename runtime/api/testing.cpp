#include <deque>

#include <caf/send.hpp>
#include <fmt/format.h>

#include <starling/actors/worker/ledger.hpp>
#include <starling/runtime/api/source.hpp>
#include <starling/runtime/node/output/summary.hpp>
#include <starling/runtime/simulation/simulation.hpp>
#include <starling/testing.hpp>

namespace starling::testing {
namespace {

std::vector<float> floats_of(const tensor& values) {
  if (values.empty() || values.type() != dtype::float32)
    return {};
  const auto host = values.to({});
  return {host.values().begin(), host.values().end()};
}

message shown(const packet& given) {
  const auto& head = head_of(given);
  message result{std::string(type_of(given).name), to_string(head.from), to_string(head.to)};
  if (const auto* up = std::get_if<push>(&given))
    result.values = floats_of(up->gradient);
  if (const auto* down = std::get_if<model>(&given))
    result.values = floats_of(down->values.parameters);
  return result;
}

struct script_state {
  std::vector<float> start;
  trainer_script script;
  /// What the script has thrown. It is rethrown in the test: if it ended the worker, a failed
  /// assertion would look like a fault.
  std::exception_ptr thrown;
};

class scripted_learner : public learner {
public:
  explicit scripted_learner(script_state& own) : own_(own) {}

  layout tensors() const override {
    return {{.name = "weight", .shape = {std::ssize(own_.start)}}};
  }
  weights initial_weights() override { return {tensor::of(own_.start)}; }

  contribution compute(int rank, const assignment& work) override {
    try {
      const auto gradient = own_.script({rank, work.batch, work.values.parameters.to({}).values()});
      if (gradient.size() != own_.start.size())
        throw setup_error(fmt::format("the script has returned {} values; return {}",
                                      gradient.size(), own_.start.size()));
      return {.gradient = tensor::of(gradient), .examples = 1};
    } catch (...) {
      own_.thrown = std::current_exception();
      return {.gradient = tensor::zeros(own_.start.size()), .examples = 1};
    }
  }

  std::optional<test_score> evaluate(const weights& /*model*/,
                                     const std::function<bool()>& /*gives_up*/) override {
    return std::nullopt;
  }

private:
  script_state& own_;
};

plan plan_of(std::string_view toml, const std::vector<std::string>& settings, script_state& own) {
  config::document file(toml, "cluster.toml");
  for (const auto& assignment : settings)
    file.set(assignment);
  file.set(fmt::format("model={{kind='synthetic', parameters={}}}", own.start.size()));
  auto run =
      make_plan(std::move(file), libtorch_backend,
                {.make_learner = [&own](const workload& /*task*/, const placement& /*where*/) {
                  return std::make_unique<scripted_learner>(own);
                }});
  for (auto& spec : run.cluster.nodes)
    spec.device.wanted = config::device_request::kind::cpu;
  return run;
}

} // namespace

class cluster::state {
public:
  state(std::string_view toml, script_state own, const std::vector<std::string>& settings)
      : script_(std::move(own)),
        plan_(plan_of(toml, settings, script_)),
        reports_(std::make_shared<monitor>(monitor::settings{
            .steps = plan_.training.steps,
            .eval_every = plan_.eval_every,
            .checkpoint_every = plan_.cluster.run.checkpoint_every,
            .clock = [this] { return clock.now(); },
            .servers = plan_.cluster.owners(),
            .servers_echo = plan_.cluster.replication.byzantine > 0 || plan_.gossip,
            .attackers = attackers_in(plan_.faults),
            .gossip = plan_.gossip,
            .on_step =
                [this](const update_record& update, const weights& snapshot) {
                  models_[update.rank] = newest_ = snapshot.parameters;
                }})),
        actors_(clock, plan_, reports_,
                {.newest = std::bind_front(&state::newest_checkpoint, this),
                 .recall = std::bind_front(&state::recall, this)},
                [this](packet next) { arriving.push_back(std::move(next)); }) {}

  /// Returns whether a message has come before `until` and before the end of the run.
  bool await_message(duration until) {
    settle();
    while (arriving.empty() && !summary && clock.step(until))
      settle();
    return !arriving.empty() && !summary;
  }

  packet take_message() {
    if (arriving.empty())
      throw setup_error("no message is about to arrive; call next() first");
    auto first = std::move(arriving.front());
    arriving.pop_front();
    return first;
  }

  void hand_over(packet next) {
    actors_.hand_over(std::move(next));
    settle();
  }

  void tell(std::string_view name, auto order) {
    const auto who = owner_named(name);
    if (who.kind != role::peer && std::is_same_v<decltype(order), set_gossip>)
      throw setup_error(fmt::format("{} does not gossip; name a peer", name));
    caf::anon_send(actors_.actors().find(who), order);
    settle();
  }

  int64_t steps() const { return summary ? summary->result.steps : reports_->latest().step; }

  std::vector<float> parameters(std::string_view name) const {
    auto values = summary ? summary->result.final_model.parameters : newest_;
    if (!name.empty()) {
      const auto found = models_.find(owner_named(name).rank);
      values = found != models_.end() ? found->second : tensor();
    }
    return values.empty() ? script_.start : floats_of(values);
  }

private:
  member owner_named(std::string_view name) const {
    for (int rank = 0; rank < plan_.cluster.owners(); ++rank)
      if (const member who{plan_.gossip ? role::peer : role::server, rank}; to_string(who) == name)
        return who;
    throw setup_error(fmt::format(R"(there is no {}; name a server or a peer, as in "{}-0")", name,
                                  plan_.gossip ? "peer" : "server"));
  }

  void settle() {
    for (clock.settle(); reports_->has_reports(); clock.settle()) {
      auto item = reports_->next({}).value();
      std::visit([this](auto& typed) { this->on(typed); }, item);
    }
    if (script_.thrown)
      std::rethrow_exception(std::exchange(script_.thrown, nullptr));
  }

  void on(const auto& /*report*/) {}
  void on(const timed_event& item) { events.push_back(published(item.news)); }
  void on(const measurement& point) { last_ = point; }
  void on(const run_result& result) { summary = {.result = result, .last = last_}; }
  void on(const run_finished& /*notice*/) {
    actors_.actors().halt_owners({{run_status::interrupted}, true});
  }

  void on(const worker_result& result) {
    if (result.end.status == run_status::failed)
      actors_.actors().report_gone({.rank = result.worker.rank, .reason = result.end.reason});
  }

  void on(const checkpoint_due& due) {
    constexpr size_t kept_max = 3;
    auto& kept = checkpoints_[due.who];
    kept.push_front(due.state);
    kept.resize(std::min(kept.size(), kept_max));
  }

  std::optional<saved_state> newest_checkpoint(int rank) {
    const auto& kept = checkpoints_[{plan_.gossip ? role::peer : role::server, rank}];
    return kept.empty() ? std::nullopt : std::optional(kept.front());
  }

  std::optional<saved_state> recall(int rank, int64_t kept_seq) {
    for (const auto& saved : checkpoints_[member::worker(rank)])
      if (ledger::saved_matches(saved, kept_seq))
        return saved;
    return std::nullopt;
  }

  // Destroying `clock` runs its actors once more, so everything that they use is declared first.
  script_state script_;
  plan plan_;
  std::map<member, std::deque<saved_state>> checkpoints_; ///< The newest first.
  std::map<int, tensor> models_;
  tensor newest_;
  measurement last_;

public:
  std::deque<packet> arriving;
  std::vector<run_event> events;
  std::optional<run_summary> summary;
  virtual_system clock;

private:
  std::shared_ptr<monitor> reports_;
  simulation actors_;
};

cluster::cluster(std::string_view toml, std::vector<float> start, trainer_script script,
                 const std::vector<std::string>& settings)
    : state_(with_setup_errors([&] {
        return std::make_unique<state>(toml, script_state{std::move(start), std::move(script)},
                                       settings);
      })) {}

// The actors must empty their mailboxes before the simulated network is destroyed.
cluster::~cluster() {
  state_->clock.settle();
}

std::optional<message> cluster::next(std::string_view type, nanoseconds limit) {
  for (const auto until = now() + limit; state_->await_message(until); deliver())
    if (const auto& first = state_->arriving.front(); type.empty() || type_of(first).name == type)
      return shown(first);
  return std::nullopt;
}

void cluster::deliver() {
  state_->hand_over(state_->take_message());
}

void cluster::drop() {
  state_->take_message();
}

void cluster::repeat() {
  state_->arriving.push_front(state_->take_message());
  state_->hand_over(state_->arriving.front());
}

void cluster::delay(nanoseconds pause) {
  state_->clock.after(pause, [&arriving = state_->arriving, later = state_->take_message()] {
    arriving.push_back(later);
  });
}

void cluster::pass(nanoseconds time) {
  const auto until = now() + time;
  while (state_->await_message(until))
    deliver();
  if (!state_->summary)
    state_->clock.pass(until - now());
}

run_end cluster::finish(nanoseconds limit) {
  pass(limit);
  if (const auto& over = state_->summary)
    return published(over->result.end);
  throw run_error(fmt::format("the run is at step {} after {}; give it longer", steps(),
                              config::to_string(limit)));
}

void cluster::tell(std::string_view actor, set_learning_rate order) {
  state_->tell(actor, order);
}

void cluster::tell(std::string_view actor, set_gossip order) {
  state_->tell(actor, order);
}

nanoseconds cluster::now() const {
  return state_->clock.now();
}

int64_t cluster::steps() const {
  return state_->steps();
}

std::vector<float> cluster::parameters(std::string_view actor) const {
  return state_->parameters(actor);
}

const std::vector<run_event>& cluster::events() const {
  return state_->events;
}

std::string cluster::summary() const {
  if (const auto& over = state_->summary)
    return to_json(*over);
  throw setup_error("the run is not over; call finish() first");
}

} // namespace starling::testing
