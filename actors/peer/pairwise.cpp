// AD-PSGD (Lian et al., ICML 2018). Gradients are applied the moment they arrive, whatever else is
// going on. Beside that, a peer invites a neighbour, gets its model s, moves half-way there by δ,
// and transfers −δ. One adds what the other subtracts, so the sum of the models is kept whatever
// either has done in between. An invitation is answered at once, so no graph can deadlock.

#include <numeric>

#include <starling/actors/peer/mixer.hpp>
#include <starling/kernels/random.hpp>

namespace starling::gossip {
namespace {

using enum invitation::word;

class pairwise : public mixer {
public:
  explicit pairwise(peer_core& core)
      : mixer(core), draws_(core.setup.training.compressed.seed, "partners", core.rank()) {}

  void begin() override {
    auto& own = core_.own;
    own.counts.resize(static_cast<size_t>(core_.keys.graph.size()));
    own.counters.steps = std::max(own.counters.steps, own.counts.at(core_.rank()));
    recount();
    compute();
  }

  void take(const tensor& gradient) override {
    is_computing_ = false;
    if (!std::exchange(is_gradient_stale_, false))
      core_.own.descend(gradient);
    ++core_.own.counts.at(core_.rank());
    recount();
    if (!next_invitation_)
      pause({});
    compute();
  }

  void advance() override {
    for (auto& [rank, other] : core_.others.all()) {
      while (!other.transfers.inbox().empty())
        add(rank, other.transfers.take(other.transfers.inbox().begin()));
      if (other.is_done() && !core_.wants_model)
        core_.skip_to(core_.steps());
    }
    if (const auto due = alarm(); due && *due <= core_.now)
      invite_someone();
  }

  std::optional<duration> alarm() const override {
    return !exchange_ && is_open_to_exchanges() ? next_invitation_ : std::nullopt;
  }

  void hear(const invitation& message) override {
    const int from = message.head.from.rank;
    const bool is_current =
        is_exchange(from, message.id, message.says == busy || message.says == recall);
    if (message.says == busy || message.says == recall)
      take_overdue(from, message.id);
    if (message.says == invite && !is_current)
      answer(from, message.id);
    else if (message.says != invite && is_current)
      end_exchange();
    if (message.says == recall)
      core_.send(from, invitation{.says = dropped, .id = message.id});
  }

  void hear(const snapshot& message) override {
    const int from = message.head.from.rank;
    const double age = age_in(message.age);
    // Without the model that they have made, the others' steps would only cut its own training
    // short.
    if (!core_.is_behind(age))
      merge(message.counts);
    const bool is_current = is_exchange(from, message.id, true);
    if (!is_current && !take_overdue(from, message.id))
      return;
    auto& own = core_.own;
    if (core_.is_behind(age)) { // The stale one of the two is to copy a model instead.
      core_.others[from].said.age = {age};
    } else if (core_.is_stale(age, own.age)) {
      core_.others[from].is_owed_beacon = true;
    } else if (const auto theirs = own.screen(message.values); !theirs.empty()) {
      auto [mine, their_change] = kernels::meet_half_way(own.values.parameters, theirs);
      own.values.parameters = std::move(mine);
      ++own.counters.exchanges;
      core_.others.post(from, {.tag = message.id,
                               .values = std::move(their_change),
                               .counts = counts(),
                               .age = {own.age}});
      own.age = std::midpoint(own.age, age);
    }
    if (is_current)
      complete_exchange();
  }

  // A transfer to a peer that is lost stays open, so that the sum is whole if it comes back.
  void note(const neighbourhood::change& change) override {
    if (change.has_restarted)
      last_invitations_.erase(change.rank);
    overdue_.erase(change.rank);
    if (exchange_ && exchange_->with == change.rank)
      end_exchange();
  }

  void note_copy() override {
    is_gradient_stale_ = is_computing_;
    core_.skip_to(core_.copied_step);
  }

  void tick() override {
    for (auto& [rank, waiting] : overdue_)
      ++waiting.ticks;
    core_.own.counters.missed += static_cast<int64_t>(std::erase_if(
        overdue_, [&](const auto& item) { return core_.has_waited_too_long(item.second.ticks); }));
    if (exchange_ && core_.has_waited_too_long(++exchange_->ticks)) {
      ++core_.own.counters.missed;
      end_exchange();
    }
  }

  void nudge() override {
    for (auto& [rank, waiting] : overdue_)
      remind(waiting);
    if (exchange_)
      remind(*exchange_);
    // A partner that has died or frozen must not keep this peer from mixing with the others.
    if (exchange_ && is_overdue(*exchange_)) {
      if (exchange_->is_ours)
        overdue_.insert_or_assign(exchange_->with, *exchange_);
      end_exchange();
    }
    // The counts end the run, so they must spread even if no models do.
    if (const auto partners = core_.others.partners();
        ++quiet_nudges_ > quiet_nudges_max && !partners.empty() && !is_done())
      core_.send(partners[draws_.below(partners.size())],
                 snapshot{.counts = counts(), .age = {core_.own.age}});
  }

  bool is_done() const override { return !is_computing_ && core_.own.step == core_.steps(); }
  bool is_settled() const override { return !exchange_ && overdue_.empty(); }

private:
  static constexpr int quiet_nudges_max = 8;

  struct exchange {
    int with = 0;
    int64_t id = 0;
    bool is_ours = false; ///< This peer has invited the other.
    duration began{};
    int64_t ticks = 0;
    int64_t nudges = 0;
  };

  void remind(exchange& open) {
    if (is_reminder_due(++open.nudges))
      core_.send(open.with, invitation{.says = open.is_ours ? invite : recall, .id = open.id});
  }

  /// Until one exchange has shown how long they take, only silence tells that from a slow link.
  bool is_overdue(const exchange& open) const {
    return open.nudges > quiet_nudges_max &&
           (usual_time_ ? core_.now - open.began > 4 * *usual_time_
                        : core_.others[open.with].silent_ticks > 1 && open.ticks > 1);
  }

  /// Whether that is an overdue invitation, which is then answered.
  bool take_overdue(int from, int64_t id) {
    const auto found = overdue_.find(from);
    if (found == overdue_.end() || found->second.id != id)
      return false;
    overdue_.erase(found);
    return true;
  }

  void compute() {
    is_computing_ = core_.own.step < core_.steps() && !core_.own.divergence();
    if (is_computing_)
      core_.assign(core_.own.counts.at(core_.rank()));
  }

  bool is_open_to_exchanges() const {
    return core_.is_mixing && !core_.wants_model && core_.own.step < core_.steps();
  }

  bool is_exchange(int with, int64_t id, bool is_ours) const {
    return exchange_ && exchange_->with == with && exchange_->id == id &&
           exchange_->is_ours == is_ours;
  }

  bool is_free(int rank) const {
    return core_.others.is_partner(rank) && core_.others[rank].transfers.open() == 0 &&
           !overdue_.contains(rank);
  }

  void invite_someone() {
    auto choices = core_.others.partners();
    const bool is_passive = core_.keys.graph.is_passive(core_.rank());
    std::erase_if(choices, [&](int rank) {
      return !is_free(rank) || (is_passive && !core_.others.is_bridge_to(rank));
    });
    next_invitation_.reset(); // With nobody to ask, the next gradient sets it again.
    if (choices.empty())
      return;
    exchange_ = {choices[draws_.below(choices.size())], ++invitations_, true, core_.now};
    core_.send(exchange_->with, invitation{.says = invite, .id = exchange_->id});
  }

  void answer(int from, int64_t id) {
    auto& last = last_invitations_[from];
    // Serving two at once, this peer would be moved twice from where both of them saw it.
    if (id > last && !exchange_ && is_open_to_exchanges() && is_free(from)) {
      exchange_ = {from, id, false, core_.now};
      core_.send(from, snapshot{.id = id,
                                .values = core_.own.values.parameters,
                                .counts = counts(),
                                .age = {core_.own.age}});
    } else {
      core_.send(from, invitation{.says = busy, .id = id});
    }
    last = std::max(last, id);
  }

  void add(int from, const transfer& arrival) {
    auto& own = core_.own;
    merge(arrival.counts);
    if (const auto change = own.screen(arrival.values); !change.empty()) {
      own.values.parameters = decoded{.dense = change}.added_to(own.values.parameters);
      ++own.counters.exchanges;
    }
    if (is_exchange(from, arrival.tag, false)) {
      own.age = std::midpoint(own.age, age_in(arrival.age));
      complete_exchange();
    }
  }

  void complete_exchange() {
    usual_time_ = core_.now - exchange_.value().began;
    end_exchange();
  }

  void end_exchange() {
    pause(core_.now - exchange_.value().began);
    exchange_.reset();
  }

  /// At random, so that two peers do not keep inviting each other at the same moment.
  void pause(duration last_exchange) {
    const auto longest = core_.keys.pause.value_or(
        std::max(core_.step_time, std::min<duration>(2 * last_exchange, core_.setup.timing.tick)));
    next_invitation_ =
        core_.now + std::chrono::ceil<duration>(longest * draws_.uniform()) + duration(1);
  }

  tensor counts() {
    quiet_nudges_ = 0;
    return tensor::of(core_.own.counts);
  }

  void merge(const tensor& theirs) {
    auto& counts = core_.own.counts;
    if (theirs.type() != dtype::int64 || theirs.size() != counts.size())
      return;
    const int64_t total = core_.steps() * std::ssize(counts);
    for (size_t rank = 0; rank < counts.size(); ++rank)
      counts[rank] = std::max(counts[rank], std::min(theirs.data<int64_t>()[rank], total));
    recount();
  }

  void recount() {
    const auto& counts = core_.own.counts;
    core_.skip_to(static_cast<int64_t>(std::reduce(counts.begin(), counts.end(), 0.0) /
                                       static_cast<double>(counts.size())));
  }

  random_stream draws_;
  std::optional<exchange> exchange_;
  std::map<int, exchange> overdue_;    ///< Invitations that are still open, but hold up no other.
  std::optional<duration> usual_time_; ///< Of the last exchange of models.
  std::optional<duration> next_invitation_;
  std::map<int, int64_t> last_invitations_; ///< The highest that each neighbour has sent.
  int64_t invitations_ = 0;
  int quiet_nudges_ = 0;
  bool is_computing_ = false;
  bool is_gradient_stale_ = false;
};

} // namespace

std::unique_ptr<mixer> make_pairwise_mixer(peer_core& core) {
  return std::make_unique<pairwise>(core);
}

} // namespace starling::gossip
