// The exchange among workers that may lie. The servers are the owners, and nothing that a worker
// says or withholds can stop a round.
//
// A push is judged only once every owner vouches for its slice of the gradient, so the quorum is of
// gradients that have arrived. The owners then run the rule on those. Each time that it needs the
// distances between rows, the primary adds up their shares. If an owner dies, the round is lost,
// since a liar need not send its gradient again.

#include <cmath>
#include <utility>

#include <starling/actors/server/exchange_coordinator.hpp>

namespace starling {
namespace {

class robust_coordinator : public exchange_coordinator {
public:
  using exchange_coordinator::exchange_coordinator;

  void meet(const view_change& change) override {
    open_round();
    unreachable_.erase(change.who);
    if (has_plan_ && has(plan_.owners, change.who))
      is_valid_ = false;
    else if (has_plan_ && has(plan_.senders, change.who))
      comm_.send(change.who, plan_);
    if (change.has_restarted) {
      held_.erase(change.who);
      pushes_.erase(change.who);
      complete_.erase(change.who);
    }
  }

  void forget(member worker) override { held_.erase(worker); }

  void hear(const packet& message) override {
    const auto from = head_of(message).from;
    if (const auto* report = std::get_if<exchange_report>(&message)) {
      hear(*report);
    } else if (const auto* news = std::get_if<slice_report>(&message);
               news != nullptr && news->attempt == plan_.attempt && has(plan_.owners, from)) {
      reports_[from] = *news;
      add_up_distances();
    }
  }

  // -- Pushes -------------------------------------------------------------------------------------

  bool holds_back(const push& message) override {
    held_.insert_or_assign(message.head.from, message);
    return true;
  }

  std::optional<push> take_released() override {
    open_round();
    hear_own_reports();
    for (auto& [worker, message] : held_) {
      const auto is_finite = vouching_for(worker);
      // The plan can follow a gradient that has more tensors only once its push has been judged.
      const auto& loop = message.loop;
      const bool is_reshaped = loop && training_.given().site == update_site::replicas &&
                               loop->added_sizes != training_.added_sizes();
      const bool needs_none = message.seq != round_ || (loop && loop->is_idle) || is_reshaped ||
                              (has_plan_ && !is_valid_);
      if (!is_finite && !needs_none)
        continue;
      message.gradient = tensor::of(std::array{is_finite.value_or(true) ? 0.0F : NAN});
      return std::move(held_.extract(worker).mapped());
    }
    return std::nullopt;
  }

  // -- A round ------------------------------------------------------------------------------------

  void review(std::vector<member> expected, bool /*is_wanted_here*/) override {
    open_round();
    const bool has_grown = std::cmp_not_equal(plan_.size, training_.gradient_sizes().parameters);
    if (!std::exchange(has_plan_, true) || (has_grown && !is_closed_)) {
      reports_.clear();
      planned_at_ = comm_.age();
      plan_.owners = owners();
      plan_.senders.clear();
      plan_.receivers = {comm_.self()};
      begin_attempt(std::vector(plan_.owners.size(), 1 / static_cast<double>(plan_.owners.size())));
    }
    is_valid_ &= std::ranges::all_of(plan_.owners, [&](member owner) {
      return owner == comm_.self() ||
             (comm_.members().is_live(owner) && !unreachable_.contains(owner));
    });
    if (is_closed_ || std::ranges::includes(plan_.senders, expected))
      return;
    std::set<member> all(expected.begin(), expected.end());
    all.insert(plan_.senders.begin(), plan_.senders.end());
    plan_.senders.assign(all.begin(), all.end());
    send_plan();
  }

  std::optional<settlement> settle(aggregate& merged) override {
    hear_own_reports();
    if (!is_closed_ && !merged.is_lost() && is_valid_) {
      if (awaits_grown_slices())
        return std::nullopt;
      close(merged);
      hear_own_reports();
    }
    if (!is_closed_ || !is_valid_ || !is_sound_) {
      merged = {};
      return settlement{};
    }
    if (!complete_.contains(comm_.self()) || last_squares_.empty() || awaits_workers())
      return std::nullopt;
    merged = chosen_;
    training_.suspect(rows_, oddness_of(rows_, last_squares_), is_overdue_);
    std::vector<member> holders;
    std::ranges::copy_if(plan_.receivers, std::back_inserter(holders),
                         [&](member one) { return complete_.contains(one); });
    return commit(std::move(holders), merged);
  }

protected:
  void begin_round() override {
    has_plan_ = false;
    reports_.clear();
    last_squares_.clear();
    ready_at_.reset();
    mostly_sent_at_.reset();
  }

private:
  /// Each must get a block of every bucket.
  std::vector<member> owners() const {
    const auto cuts = own_.layout_of(training_.gradient_sizes().parameters);
    const auto block = static_cast<size_t>(training_.given().compressed.keys.block_size);
    auto found = reachable_servers();
    return cuts.size() / cuts.buckets() / block > 2 * found.size() ? found
                                                                   : std::vector{comm_.self()};
  }

  void hear(const exchange_report& report) {
    using enum exchange_report::state;
    const auto from = report.head.from;
    if (report.attempt != plan_.attempt)
      return;
    if (report.what == complete && has(plan_.receivers, from))
      complete_.insert(from);
    is_sound_ &= report.what != unsound || from != comm_.self();
    if (report.what != cut_off || from.kind != role::worker)
      return;
    for (const auto owner : plan_.owners)
      if (owner != comm_.self() && std::ranges::count(report.unreachable, owner) > 0)
        note_cut(owner, from);
  }

  // A worker repeats its complaint after each timeout.
  void note_cut(member owner, member witness) {
    auto& ages = witnesses_[owner];
    ages[witness] = comm_.age();
    std::erase_if(ages, [&](const auto& item) {
      return comm_.timing().outlasts(comm_.age() - item.second, 2 * comm_.timing().timeout);
    });
    if (std::ssize(ages) > faulty())
      give_up_on(owner, witness);
  }

  int faulty() const { return training_.aggregation().faulty(); }

  /// Whether the worker's gradient is finite, once all owners have their slices of it.
  std::optional<bool> vouching_for(member worker) const {
    if (!has_plan_ || reports_.size() < plan_.owners.size())
      return std::nullopt;
    bool is_finite = true;
    for (const auto& [owner, report] : reports_) {
      if (std::ranges::count(report.spoilt, worker) > 0)
        is_finite = false;
      else if (std::ranges::count(report.finite, worker) == 0)
        return std::nullopt;
    }
    return is_finite;
  }

  /// The pushes that have made the gradients grow were judged before their slices could come.
  bool awaits_grown_slices() {
    planned_at_ = comm_.is_progressing(role::worker) ? comm_.age() : planned_at_;
    const auto is_missing = [&](const admitted_row& row) {
      return row.is_finite() && !vouching_for(member::worker(row.worker));
    };
    return !comm_.timing().outlasts(comm_.age() - planned_at_, comm_.timing().timeout) &&
           std::ranges::any_of(training_.rows_by_rank(), is_missing);
  }

  void close(const aggregate& merged) {
    is_closed_ = true;
    chosen_ = merged;
    rows_ = training_.rows_by_rank();
    is_overdue_ = training_.is_short_of_quorum();
    order_ = {.attempt = plan_.attempt, .round = round_, .faulty = faulty()};
    for (const auto& row : rows_) {
      if (row.is_finite())
        is_valid_ &= vouching_for(order_.rows.emplace_back(member::worker(row.worker))) == true;
      else
        --order_.faulty;
    }
    if (!is_valid_)
      return;
    for (const auto& [worker, message] : pushes_)
      plan_.receivers.push_back(worker);
    std::ranges::sort(plan_.receivers);
    send_plan();
    send_order();
  }

  void send_order() {
    for (const auto owner : plan_.owners)
      if (owner != comm_.self())
        comm_.send(owner, order_);
    own_.follow(order_);
  }

  // All owners run the same rule with the same distances, so all ask for the same ones next.
  void add_up_distances() {
    const auto is_current = [&](const auto& item) {
      return item.second.known == std::ssize(order_.known);
    };
    if (!is_closed_ || !is_valid_ || !std::ranges::all_of(reports_, is_current))
      return;
    const auto& own = reports_.at(comm_.self());
    std::vector<double> sums(own.squares.size());
    for (const auto& [owner, report] : reports_)
      for (size_t index = 0; index < sums.size(); ++index)
        sums[index] += report.squares.at(index);
    if (own.is_done) {
      last_squares_ = std::move(sums);
      return;
    }
    order_.known.insert(order_.known.end(), sums.begin(), sums.end());
    send_order();
  }

  // A worker that is not waited for gets the aggregate from this server. The last few may be liars,
  // and get only a tick.
  bool awaits_workers() {
    const auto missing = std::ranges::count_if(plan_.receivers, [&](member one) {
      return comm_.members().is_live(one) && !complete_.contains(one);
    });
    const int64_t now = comm_.age();
    ready_at_ = ready_at_.value_or(now);
    if (missing <= faulty())
      mostly_sent_at_ = mostly_sent_at_.value_or(now);
    return missing > 0 && mostly_sent_at_.value_or(now) == now &&
           !comm_.timing().outlasts(now - *ready_at_, comm_.timing().timeout);
  }

  std::map<member, push> held_;
  /// For each owner, the workers that cannot reach it, and when they said so.
  std::map<member, std::map<member, int64_t>> witnesses_;
  bool has_plan_ = false; ///< From here on, all is of the open round.
  std::map<member, slice_report> reports_;
  aggregate chosen_; ///< As the pipeline has made it of `rows_`.
  std::vector<admitted_row> rows_;
  bool is_overdue_ = false;
  slice_order order_;
  std::vector<double> last_squares_; ///< Of the rows from the result, once that is known.
  int64_t planned_at_ = 0;           ///< These three are ages of this server.
  std::optional<int64_t> ready_at_;
  std::optional<int64_t> mostly_sent_at_;
};

} // namespace

std::unique_ptr<exchange_coordinator> make_robust_coordinator(
    const exchange_coordinator::references& to) {
  return std::make_unique<robust_coordinator>(to);
}

} // namespace starling
