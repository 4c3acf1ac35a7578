#include <ranges>
#include <utility>

#include <starling/actors/peer/collection.hpp>

namespace starling::gossip {
namespace {

/// Each holds a model of every peer.
constexpr size_t measurements_max = 3;

/// Keeps the run's totals from overflowing.
constexpr int64_t counter_max = INT64_MAX / config::peers_max;

/// An order to stop the whole run reaches every peer within this time.
constexpr duration stop_spread = std::chrono::seconds(3);

/// For each tick that a measurement's report takes to cross, the peer sends none for so many.
constexpr int64_t rest_per_tick = 10;

} // namespace

// -- Reporting ------------------------------------------------------------------------------------

void collection::submit(peer_report own, duration now) {
  now_ = now;
  own_ = std::move(own);
  concluding_ticks_ = 0;
  turn_to(collector_);
  // The peers before the collector may have come back.
  call_earlier_ranks();
}

void collection::call_earlier_ranks() {
  for (const int other : neighbours_.ranks())
    if (other < collector_)
      call(other);
}

int collection::next_collector() const {
  return *std::ranges::upper_bound(neighbours_.ranks(), collector_);
}

void collection::forget(int other) {
  newest_marks_.erase(other);
  for (auto* ranks : {&absent_, &called_, &training_on_})
    ranks->erase(other);
}

void collection::call(int other, bool is_answer) {
  comm_.send(member::peer(other),
             roll_call{.is_answer = is_answer, .is_interrupted = is_interrupted()});
}

duration collection::stop_limit() const {
  return comm_.timing().timeout + keys_.timeout;
}

bool collection::is_stop_unanswered() const {
  return is_interrupted() && !is_concluding() &&
         (training_on_.contains(collector_) ||
          comm_.timing().outlasts(interrupted_ticks_, 2 * stop_limit()));
}

void collection::turn_to(int collector) {
  const auto before = member::peer(std::exchange(collector_, collector));
  // A collector that has the last report has had nothing to say since.
  if (before.rank != collector || !comm_.transfers(before).is_sending<peer_report>())
    comm_.expect(member::peer(collector));
  if (before.rank != collector)
    comm_.abandon<peer_report>(before);
  if (own_ && collector == rank())
    hear(*own_, now_);
  else if (own_)
    comm_.send(member::peer(collector), *own_);
  if (is_concluding())
    call_the_roll();
}

void collection::note_restart(int other) {
  if (other == collector_)
    turn_to(collector_);
  if (interrupted_at_.contains(other))
    interrupted_at_[other] = INT32_MIN; // It is back, so its report is no longer its last.
}

void collection::hear(const roll_call& message) {
  const int from = message.head.from.rank;
  const auto& timing = comm_.timing();
  if (!message.is_interrupted &&
      timing.outlasts(interrupted_ticks_, std::min(stop_spread, timing.timeout)))
    training_on_.insert(from);
  if (!message.is_answer)
    call(from, true);
  else if (from < collector_ && !neighbours_.has_vanished(from) &&
           !comm_.has_timed_out(message.head.from))
    turn_to(from);
}

void collection::tick() {
  const bool is_progressing = comm_.is_progressing();
  const auto count = [&](int64_t& ticks) { ticks = is_progressing ? 0 : ticks + 1; };
  for (auto& [mark, next] : measurements_)
    count(next.idle_ticks);
  if (is_interrupted())
    count(interrupted_ticks_);
  else
    forget_interrupted();
  rest_ticks_ = std::max<int64_t>(0, rest_ticks_ - 1);
  if (is_final())
    call_earlier_ranks();
  if (is_concluding()) {
    count(concluding_ticks_);
    call_the_roll();
  } else if (own_ && collector_ != rank()) {
    watch_report();
  }
}

void collection::watch_report() {
  const auto collector = member::peer(collector_);
  const auto& transfers = comm_.transfers(collector);
  if (!is_final() && !transfers.is_sending<peer_report>()) {
    own_.reset();
    return;
  }
  rest_ticks_ += transfers.is_moving() ? rest_per_tick : 0;
  call(collector_);
  if (comm_.has_timed_out(collector))
    turn_to(next_collector());
}

// -- Collecting -----------------------------------------------------------------------------------

void collection::hear(peer_report theirs, duration now) {
  const int from = theirs.head.from.rank;
  const int64_t mark = theirs.mark;
  newest_marks_[from] = std::max(newest_marks_[from], mark);
  absent_.erase(from);
  if (mark <= published_mark_ ||
      !flat_sizes::of(model_.values).fit(theirs.values.parameters, theirs.values.buffers))
    return;
  theirs.values = screened(theirs.values, model_.where());
  theirs.step = std::clamp<int64_t>(theirs.step, 0, model_.steps());
  for (const auto field : counter_fields)
    theirs.counters.*field = std::clamp<int64_t>(theirs.counters.*field, 0, counter_max);
  if (!std::isnormal(theirs.weight) || theirs.weight < 0)
    theirs.values = {};
  if (mark == peer_report::final_mark && theirs.is_interrupted)
    interrupted_at_[from] = comm_.age();
  else if (mark == peer_report::final_mark)
    interrupted_at_.erase(from);
  auto& next = measurements_[mark];
  next.reports.insert_or_assign(from, std::move(theirs));
  next.completed = now;
  // A liar's marks must not push out the next real one, nor the last.
  if (measurements_.size() > measurements_max + 1)
    measurements_.erase(std::next(measurements_.begin(), measurements_max));
}

/// A peer that is stopped alone leaves a run that goes on. It may come back, and is then to be
/// waited for. Its report is kept only for as long as this peer may yet be stopped too.
void collection::forget_interrupted() {
  const auto last = measurements_.find(peer_report::final_mark);
  if (last == measurements_.end())
    return;
  auto& reports = last->second.reports;
  std::erase_if(interrupted_at_, [&](const auto& item) {
    const auto [other, age] = item;
    if (!is_final() && !comm_.timing().outlasts(comm_.age() - age, stop_limit()))
      return false;
    newest_marks_.erase(other);
    reports.erase(other);
    return true;
  });
  if (reports.empty())
    measurements_.erase(last);
}

void collection::call_the_roll() {
  if (!is_interrupted())
    forget_interrupted();
  const auto& reports = measurements_[peer_report::final_mark].reports;
  for (const int other : neighbours_.ranks()) {
    if (reports.contains(other))
      continue;
    if (called_.insert(other).second)
      comm_.expect(member::peer(other));
    call(other);
  }
}

bool collection::is_there(int other) const {
  return !neighbours_.has_vanished(other) && !training_on_.contains(other) &&
         (!called_.contains(other) || !comm_.has_timed_out(member::peer(other)));
}

std::optional<std::map<int, peer_report>> collection::final_reports() const {
  if (!is_concluding())
    return std::nullopt;
  const auto& reports = measurements_.at(peer_report::final_mark).reports;
  // An honest peer may be busy for as long as it likes. A liar could only pretend to be.
  const auto& timing = comm_.timing();
  if ((keys_.distrusts() && timing.outlasts(concluding_ticks_, timing.join_timeout)) ||
      (is_interrupted() && timing.outlasts(concluding_ticks_, stop_limit())))
    return reports;
  for (const int other : std::views::reverse(neighbours_.ranks()))
    if (!reports.contains(other) && is_there(other))
      return std::nullopt;
  return reports;
}

bool collection::is_whole(const measurement& next) const {
  const auto& timing = comm_.timing();
  return std::ssize(next.reports) + std::ssize(absent_) >= std::ssize(neighbours_.ranks()) ||
         timing.outlasts(next.idle_ticks, timing.timeout) ||
         measurements_.size() >= measurements_max;
}

void collection::advance(duration now) {
  now_ = now;
  while (collector_ < rank() && own_ && neighbours_.has_vanished(collector_))
    turn_to(next_collector());
  const bool is_over = final_reports().has_value();
  while (!measurements_.empty() && measurements_.begin()->first != peer_report::final_mark) {
    const auto& [mark, next] = *measurements_.begin();
    const bool has_retired = own_ && own_->has_retired;
    if (!is_over && ((mark > model_.step && !has_retired) || !is_whole(next)))
      return;
    if (next.reports.contains(rank()) || (has_retired && !keys_.distrusts()))
      publish(mark, next, now);
    measurements_.erase(measurements_.begin());
  }
}

void collection::publish(int64_t mark, const measurement& next, duration now) {
  published_mark_ = mark;
  for (const int other : neighbours_.ranks())
    if (!next.reports.contains(other) && newest_marks_[other] <= mark)
      absent_.insert(other);
  auto result = merge_reports(next.reports, keys_.liars_feared(), rank());
  if (!result)
    return;
  result->step = mark;
  trainer_.score(*result);
  host_.models_merged(std::move(*result), now - next.completed);
}

} // namespace starling::gossip
