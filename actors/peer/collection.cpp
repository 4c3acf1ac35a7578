#include <utility>

#include <starling/actors/peer/collection.hpp>

namespace starling::gossip {
namespace {

/// Each holds a model of every peer.
constexpr size_t surveys_max = 3;
/// Keeps the run's totals from overflowing.
constexpr int64_t tally_max = INT64_MAX / config::peers_max;
/// An order to stop the whole run reaches every peer within this time.
constexpr duration stop_spread = std::chrono::seconds(3);

} // namespace

// -- Reporting ------------------------------------------------------------------------------------

void collection::submit(peer_report own) {
  own.head.from = core_.setup.out.self();
  own_ = std::move(own);
  concluding_ticks_ = 0;
  turn_to(collector_);
  // Those before the collector may have come back.
  for (int rank = 0; rank < collector_; ++rank)
    call(rank);
}

void collection::call(int rank, roll_call message) {
  message.is_interrupted = is_interrupted();
  core_.send(rank, message);
}

duration collection::stop_limit() const {
  return core_.setup.timing.timeout + core_.keys.timeout;
}

bool collection::is_stop_unanswered() const {
  return is_interrupted() && !is_concluding() &&
         (training_on_.contains(collector_) ||
          core_.setup.timing.outlasts(interrupted_ticks_, 2 * stop_limit()));
}

void collection::turn_to(int collector) {
  if (std::exchange(collector_, collector) != collector)
    silent_ticks_ = 0;
  may_resend_ = false;
  if (own_ && collector == core_.rank())
    hear(*own_);
  else if (own_)
    core_.send(collector, *own_);
  if (is_concluding())
    call_the_roll();
}

void collection::hear(const roll_call& message) {
  const int from = message.head.from.rank;
  if (const auto called = called_ticks_.find(from); called != called_ticks_.end())
    called->second = 0;
  const auto& timing = core_.setup.timing;
  if (!message.is_interrupted &&
      timing.outlasts(interrupted_ticks_, std::min(stop_spread, timing.timeout)))
    training_on_.insert(from);
  if (!message.is_answer) {
    call(from, {.is_answer = true, .asks = message.asks, .has = newest_marks_[from]});
    return;
  }
  if (from == collector_)
    silent_ticks_ = 0;
  const bool is_about_own = from == collector_ && own_ && message.asks == own_->mark;
  if ((from < collector_ && !core_.others.has_vanished(from)) ||
      (is_about_own && message.has < own_->mark && may_resend_))
    turn_to(from);
  else if (is_about_own && message.has >= own_->mark && !is_final())
    own_.reset();
}

void collection::tick() {
  const auto& timing = core_.setup.timing;
  for (auto& [mark, next] : surveys_)
    ++next.ticks;
  if (is_interrupted())
    ++interrupted_ticks_;
  else
    forget_interrupted();
  for (int rank = 0; is_final() && rank < collector_; ++rank)
    call(rank);
  if (is_concluding()) {
    ++concluding_ticks_;
    for (auto& [rank, ticks] : called_ticks_)
      ++ticks;
    call_the_roll();
  } else if (own_ && collector_ != core_.rank()) {
    may_resend_ = true;
    call(collector_, {.asks = own_->mark});
    if (timing.outlasts(++silent_ticks_, timing.timeout))
      turn_to(collector_ + 1);
  }
}

// -- Collecting -----------------------------------------------------------------------------------

void collection::hear(peer_report theirs) {
  const int from = theirs.head.from.rank;
  const int64_t mark = theirs.mark;
  newest_marks_[from] = std::max(newest_marks_[from], mark);
  absent_.erase(from);
  if (mark <= published_mark_ ||
      !flat_sizes::of(core_.own.values).fit(theirs.values.parameters, theirs.values.buffers))
    return;
  theirs.values = screened(theirs.values, core_.own.where());
  theirs.step = std::clamp<int64_t>(theirs.step, 0, core_.steps());
  for (const auto field : counter_fields)
    theirs.counters.*field = std::clamp<int64_t>(theirs.counters.*field, 0, tally_max);
  if (!std::isnormal(theirs.weight.value) || theirs.weight.value < 0)
    theirs.values = {};
  auto& next = surveys_[mark];
  next.reports.insert_or_assign(from, std::move(theirs));
  next.completed = core_.now;
  // A liar's marks must not push out the next real one, nor the last.
  if (surveys_.size() > surveys_max + 1)
    surveys_.erase(std::next(surveys_.begin(), surveys_max));
}

/// Those peers leave a run that goes on. They may come back, and are then to be waited for.
void collection::forget_interrupted() {
  const auto last = surveys_.find(peer_report::final_mark);
  if (last == surveys_.end())
    return;
  auto& reports = last->second.reports;
  for (const auto& [rank, report] : reports)
    if (report.is_interrupted)
      newest_marks_.erase(rank);
  std::erase_if(reports, [](const auto& item) { return item.second.is_interrupted; });
  if (reports.empty())
    surveys_.erase(last);
}

void collection::call_the_roll() {
  const auto& reports = surveys_[peer_report::final_mark].reports;
  for (int rank = 0; rank < core_.keys.graph.size(); ++rank) {
    if (reports.contains(rank))
      continue;
    called_ticks_.try_emplace(rank);
    call(rank);
  }
}

bool collection::is_there(int rank) const {
  const auto& timing = core_.setup.timing;
  const auto called = called_ticks_.find(rank);
  return !core_.others.has_vanished(rank) && !training_on_.contains(rank) &&
         (called == called_ticks_.end() || !timing.outlasts(called->second, timing.timeout));
}

std::optional<std::map<int, peer_report>> collection::final_reports() const {
  if (!is_concluding())
    return std::nullopt;
  const auto& reports = surveys_.at(peer_report::final_mark).reports;
  // An honest peer may be busy for as long as it likes. A liar could only pretend to be.
  const auto& timing = core_.setup.timing;
  if ((core_.keys.distrusts() && timing.outlasts(concluding_ticks_, timing.join_timeout)) ||
      (is_interrupted() && timing.outlasts(concluding_ticks_, stop_limit())))
    return reports;
  for (int rank = core_.keys.graph.size() - 1; rank >= 0; --rank)
    if (!reports.contains(rank) && is_there(rank))
      return std::nullopt;
  return reports;
}

bool collection::is_whole(const pending_survey& next) const {
  const auto& timing = core_.setup.timing;
  return std::ssize(next.reports) + std::ssize(absent_) >= core_.keys.graph.size() ||
         timing.outlasts(next.ticks, timing.timeout) || surveys_.size() >= surveys_max;
}

void collection::advance() {
  while (collector_ < core_.rank() && own_ && core_.others.has_vanished(collector_))
    turn_to(collector_ + 1);
  const bool is_over = final_reports().has_value();
  while (!surveys_.empty() && surveys_.begin()->first != peer_report::final_mark) {
    const auto& [mark, next] = *surveys_.begin();
    const bool has_retired = own_ && own_->has_retired;
    if (!is_over && ((mark > core_.own.step && !has_retired) || !is_whole(next)))
      return;
    if (next.reports.contains(core_.rank()) || (has_retired && !core_.keys.distrusts()))
      publish(mark, next);
    surveys_.erase(surveys_.begin());
  }
}

void collection::publish(int64_t mark, const pending_survey& next) {
  published_mark_ = mark;
  for (int rank = 0; rank < core_.keys.graph.size(); ++rank)
    if (!next.reports.contains(rank) && newest_marks_[rank] <= mark)
      absent_.insert(rank);
  auto result = merge_reports(next.reports, core_.keys.liars_feared(), core_.rank());
  if (!result)
    return;
  result->step = mark;
  core_.have_scored(*result);
  core_.setup.host->models_merged(std::move(*result), core_.now - next.completed);
}

} // namespace starling::gossip
