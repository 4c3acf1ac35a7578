#include <utility>

#include <starling/actors/algorithms/optimizers/schedule.hpp>
#include <starling/actors/worker/stream_schedule.hpp>

namespace starling {

// Fragments leave in the order of their rounds. The oldest open round can then never be held up by
// a worker that waits for a later one.
int64_t stream_schedule::next_round() const {
  int64_t next = INT64_MAX;
  for (const auto& own : lanes_)
    next = std::min(next, own.seq + (own.under_way ? stream_.count() : 0));
  return next;
}

int64_t stream_schedule::next_step() const {
  return lanes_.back().version + (lanes_.back().under_way ? 1 : 0);
}

int64_t stream_schedule::usual_due(int64_t round) const {
  return (round * stream_.local_steps.value() + stream_.count() - 1) / stream_.count();
}

int64_t stream_schedule::due(int64_t round) const {
  const int64_t last_of_step = (round + stream_.count() - 1) / stream_.count() * stream_.count();
  return usual_due(next_step() + 1 == run_.steps ? last_of_step : round);
}

int64_t stream_schedule::position() const {
  const auto& last = lanes_.back();
  const int64_t lost = (last.seq - 1) / stream_.count() - last.version;
  return std::max<int64_t>(0, clock_ - lost * stream_.local_steps.value_or(0));
}

double stream_schedule::learning_rate(const config::optimizer_table& inner) const {
  if (const auto& each = stream_.local_steps)
    return starling::learning_rate(inner, position(), run_.steps * *each);
  if (const auto& all = stream_.local_steps_in_all)
    return starling::learning_rate(inner, position(), *all);
  const double share_done = static_cast<double>(next_step()) / static_cast<double>(run_.steps);
  return starling::learning_rate(inner, position(), endless, share_done);
}

void stream_schedule::note_step(duration took) {
  ++clock_;
  ++steps_;
  computing_ += took;
  has_stepped_ = true;
}

// The cost rises only slowly, since a busy machine can make any one handover take long.
void stream_schedule::note_send(duration took) {
  steps_ = 0;
  computing_ = {};
  send_cost_ = send_cost_ ? std::min(took, *send_cost_ * 5 / 4 + duration(1000)) : took;
}

void stream_schedule::catch_up(int64_t server_clock) {
  clock_ = std::max(clock_, stream_.local_steps ? usual_due(next_round() - 1) : server_clock);
}

// In a run without a length, the first loop to end has brought every schedule to its end. A slower
// one that went on would train beyond that.
void stream_schedule::drain() {
  is_draining_ = true;
  owes_last_word_ = has_stepped_ && run_.steps == endless && !stream_.keys.delay;
}

bool stream_schedule::take_last_word() {
  return !has_unsent_steps() && std::exchange(owes_last_word_, false);
}

bool stream_schedule::has_unsent_steps() const {
  return std::ranges::any_of(lanes_, [](const stream_lane& own) { return own.tally.steps > 0; });
}

bool stream_schedule::is_drained() const {
  return is_draining_ && !owes_last_word_ && !has_unsent_steps() &&
         std::ranges::none_of(lanes_, [](const auto& own) { return own.under_way.has_value(); });
}

bool stream_schedule::is_closing() const {
  return (stream_.local_steps_in_all && clock_ >= *stream_.local_steps_in_all) ||
         (next_step() + 1 == run_.steps && stream_.index_of(next_round()) > 0);
}

bool stream_schedule::has_room() const {
  // Merging and encoding cost about twice as much again, so all three stay near 3% of the time. On
  // a GPU a handover also waits for the last step, so that measure alone could ask for far too
  // many.
  constexpr int computing_per_handover = 100;
  constexpr int steps_per_handover_max = 8;
  const bool is_worth_it =
      next_lane().tally.steps >= stream_settings::auto_steps_max ||
      steps_ >= steps_per_handover_max ||
      (steps_ > 0 && computing_ >= computing_per_handover * send_cost_.value_or(duration{}));
  // After the run has gone back, a later round may be under way, and must wait for this one.
  const auto under_way = std::ranges::count_if(
      lanes_,
      [next = next_round()](const stream_lane& own) { return own.under_way && own.seq < next; });
  // Owners sum one fragment at a time, and use their links both ways as they do.
  return is_worth_it && under_way < (run_.exchange.has_fragments ? 1 : stream_.window());
}

bool stream_schedule::may_merge(const stream_lane& own) const {
  const auto& delay = stream_.keys.delay;
  return !delay || !own.under_way || is_draining_ || next_step() >= run_.steps ||
         own.arrived.value().known.next_seq <= own.seq || clock_ >= own.sent_at() + *delay ||
         (&own == &next_lane() && clock_ >= due(next_round()));
}

std::optional<size_t> stream_schedule::due_fragment(duration now) const {
  const int64_t round = next_round();
  const auto& own = next_lane();
  if (own.under_way || next_step() >= run_.steps)
    return std::nullopt;
  bool is_due = false;
  if (is_draining_)
    is_due = has_unsent_steps() || owes_last_word_;
  else if (stream_.local_steps)
    is_due = clock_ >= due(round) || std::ranges::any_of(lanes_, [&](const auto& any) {
               return any.call.round >= round && now >= any.call.due;
             });
  else
    is_due = own.tally.steps > 0 && (is_closing() || has_room());
  return is_due ? std::optional(stream_.index_of(round)) : std::nullopt;
}

bool stream_schedule::may_step() const {
  const auto is_overdue = [&](const stream_lane& own) {
    return own.under_way && stream_.keys.delay && clock_ >= own.sent_at() + *stream_.keys.delay;
  };
  if (is_draining_ || next_step() >= run_.steps || std::ranges::any_of(lanes_, is_overdue))
    return false;
  if (stream_.local_steps)
    return clock_ < due(next_round());
  return is_closing() ? !next_lane().under_way
                      : next_lane().tally.steps < stream_settings::auto_steps_max;
}

} // namespace starling
