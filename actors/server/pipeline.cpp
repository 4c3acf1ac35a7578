#include <algorithm>
#include <cmath>
#include <utility>

#include <fmt/format.h>

#include <starling/actors/algorithms/optimizers/schedule.hpp>
#include <starling/actors/algorithms/optimizers/selection.hpp>
#include <starling/actors/algorithms/optimizers/server_step.hpp>
#include <starling/actors/server/pipeline.hpp>
#include <starling/config/text.hpp>
#include <starling/kernels/vector_math.hpp>

namespace starling {
namespace {

step_settings common_settings(std::span<const admitted_row> rows, int faulty) {
  std::vector<step_settings> all;
  for (const auto& row : rows)
    if (row.is_finite())
      all.push_back(row.how);
  return all.empty() ? step_settings{} : step_settings::common(all, faulty);
}

} // namespace

pipeline::pipeline(training_settings given, weights start)
    : settings_(std::move(given)),
      rule_(settings_.make_rule()),
      trained_size_(start.parameters.size()) {
  for (int worker = 0; worker < settings_.workers; ++worker)
    enrol(worker);
  if (const auto& stream = settings_.streaming)
    for (const auto& next : stream->fragments)
      stages_.push_back(make_stages(settings_.of_fragment(stages_.size()), next.place.size));
  else
    stages_.push_back(make_stages(settings_, trained_size_));
  set_model(std::move(start));
}

pipeline::stages pipeline::make_stages(training_settings own, size_t size) const {
  compression codecs(own.compressed, size);
  auto stepper = rule_->make_optimizer(own.optimizer);
  if (own.compressed.keys.selects_at_server())
    stepper = make_selecting_optimizer(std::move(stepper), codecs);
  return {std::move(own), settings_.aggregation, std::move(codecs), std::move(stepper)};
}

void pipeline::set_model(weights whole) {
  if (stages_.size() == 1) {
    open().model = std::move(whole);
    return;
  }
  for (auto own = stages_.begin(); const auto& next : settings_.streaming.value().fragments)
    own++->model = {whole.parameters.part(next.place.first, next.place.size)};
  stages_.back().model.buffers = whole.buffers;
  joined_ = std::move(whole);
}

weights pipeline::join_fragments() const {
  std::vector<tensor> parts(stages_.size());
  std::ranges::transform(stages_, parts.begin(),
                         [](const stages& own) { return own.model.parameters; });
  return {tensor::joined(parts), stages_.back().model.buffers};
}

void pipeline::end_here() {
  set_model(join_fragments());
  settings_.steps = version_;
}

void pipeline::forget(int worker) {
  forgotten_.absorb(records_.at(worker));
  records_.erase(worker);
  non_finite_.erase(worker);
}

flat_sizes pipeline::gradient_sizes() const {
  auto sizes = flat_sizes::of(open().model);
  sizes.parameters = codecs().gradient_size;
  return sizes;
}

outcome pipeline::judge(const push& message, int live_workers, bool is_void) {
  const int worker = message.head.from.rank;
  auto& record = records_.at(worker);
  const bool is_idle = is_void || (message.loop && message.loop->is_idle);
  static const auto stand_in = make_plain_codec(1);
  const auto& codec = settings_.exchange.has_fragments ? stand_in : codecs().upload;
  auto values =
      is_idle ? decoded{} : codec->decode(message.gradient, open().model.parameters.where());
  auto how =
      is_idle ? step_settings{} : step_settings::decode(message.settings, open().settings.parts);
  outcome result = outcome::duplicate;
  if (values.result == outcome::malformed || !how ||
      !(is_idle || flat_sizes::of(open().model).fit(message.buffers)) ||
      message.seq > saved_state::count_max || message.version < 0 || message.examples < 0 ||
      message.examples > examples_max) {
    result = outcome::malformed;
  } else if (message.seq > record.last_seq || settings_.site == update_site::replicas) {
    result = is_idle ? seat_idle(message, is_void)
                     : examine(message, std::move(values), std::move(*how), live_workers);
    note_time(message);
    record.last_seq = message.seq;
    record.last_outcome = result;
    record.is_written_off = false;
    record.masks.note_delivery(message.version);
  } else if (message.seq == record.last_seq && std::exchange(record.is_written_off, false)) {
    result = outcome::stale;
  }
  if (result != outcome::accepted)
    count_rejection(worker, result);
  return result;
}

void pipeline::note_time(const push& message) {
  // The limit keeps a liar from making the sums overflow.
  static constexpr duration longest = std::chrono::years(10);
  const auto as_duration = [](int64_t count) {
    return duration(1000 * std::clamp<int64_t>(count, 0, longest.count() / 1000));
  };
  auto& record = records_.at(message.head.from.rank);
  const auto took = as_duration(message.time.computing);
  record.computing = std::min(record.computing + took, longest);
  record.waiting = std::min(record.waiting + as_duration(message.time.waiting), longest);
  record.step_time += (took - record.step_time) / std::min<int64_t>(record.applied + 1, 4);
}

// With replicas or fragments, the dispatcher passes on only the pushes for the open round.
int64_t pipeline::staleness_of(const push& message) const {
  return settings_.site == update_site::replicas || settings_.streaming
             ? 0
             : version_ - message.version;
}

outcome pipeline::seat_idle(const push& message, bool is_void) {
  const int worker = message.head.from.rank;
  if (rule_->seats_each_once() && !is_seated(worker) &&
      (!rule_->runs_in_rounds() || staleness_of(message) == 0))
    seat({.worker = worker});
  return is_void ? outcome::stale : outcome::accepted;
}

// Two stale increments would add up, and leave a flag at 2.
// A stale push must not undo what others have written since.
void pipeline::assign_integers(const tensor& triples) {
  const auto numbers = numbers_in(triples);
  auto& integers = open().model.buffers.integers;
  integers = numbers.empty() ? integers : tensor::of(numbers_in(integers));
  for (size_t next = 0; next + 2 < numbers.size(); next += 3)
    if (const auto index = static_cast<size_t>(numbers[next]);
        index < integers.size() && numbers_in(integers)[index] == numbers[next + 1])
      integers.mutable_data<int64_t>()[index] = numbers[next + 2];
}

outcome pipeline::examine(const push& message, decoded values, step_settings how,
                          int live_workers) {
  const int worker = message.head.from.rank;
  const int64_t staleness = staleness_of(message);
  const bool in_rounds = rule_->runs_in_rounds();
  if (staleness < 0)
    return outcome::future;
  if (is_seated(worker) && (!in_rounds || staleness == 0))
    return outcome::duplicate;
  // The loss overflows long before the gradient does. NaN is a loss that was not reported.
  if (std::isinf(message.loss) || values.result == outcome::non_finite ||
      !kernels::all_finite(message.buffers.reals)) {
    if (!in_rounds || staleness == 0)
      note_non_finite(worker);
    return outcome::non_finite;
  }
  const auto weight = rule_->weigh(staleness, live_workers);
  records_.at(worker).staleness.record(staleness, weight.has_value());
  if (!weight)
    return outcome::stale;
  if (aggregation().is_on()) // Robust rules compare whole vectors.
    values = {.dense = values.to_dense(open().model.parameters.where())};
  records_.at(worker).kept_seq = message.seq;
  if (message.loop && !aggregation().is_on())
    assign_integers(message.loop->assigned_integers);
  are_examples_steps_ = message.stream && message.examples == 0;
  seat({.worker = worker,
        .weight = *weight,
        .gradient = std::move(values.dense),
        .buffers = message.buffers,
        .examples = message.stream && are_examples_steps_
                        ? std::clamp<int64_t>(message.stream->steps, 0, examples_max)
                        : message.examples,
        .loss = message.loss,
        .sparse = std::move(values.sparse),
        .how = std::move(how)});
  // A rule can lose a round in spite of some finite gradients.
  if (!aggregation().is_on() && is_last_of_step())
    lost_rounds_ = 0;
  return outcome::accepted;
}

void pipeline::seat(admitted_row row) {
  const int place = rule_->seats_each_once() ? row.worker : rows_.size();
  if (row.is_finite())
    seated_gradients_.insert(row.worker);
  rows_.add(place, round_, std::move(row));
  has_new_row_ = true;
}

void pipeline::recall_round() {
  for (const auto& row : rows_.all()) {
    unseat(row.worker);
    records_.at(row.worker).recall(round_);
  }
}

void pipeline::withdraw(int worker) {
  if (!has_gradient_of(worker))
    return;
  unseat(worker);
  seat({.worker = worker});
  auto& record = records_.at(worker);
  record.kept_seq = record.applied_seq;
}

void pipeline::note_non_finite(int worker) {
  if (rule_->seats_each_once())
    seat({.worker = worker}); // It takes its sender's seat, so that nobody waits for that worker.
  else
    non_finite_.insert(worker);
}

void pipeline::count_rejection(int worker, outcome reason) {
  auto& record = records_.at(worker);
  ++record.rejected[reason];
  if (reason == outcome::malformed && aggregation().is_on())
    record.suspected.add(1);
}

bool pipeline::is_ready(attendance present) {
  const int needed = present.is_overdue ? aggregation().rows_needed()
                                        : rule_->gradients_per_update(present.live_workers);
  if (!rule_->seats_each_once())
    return std::exchange(has_new_row_, false) && rows_.size() >= needed;
  const auto pivot = aggregation().rule().pivot();
  return rows_.size() >= needed && (!pivot || is_seated(*pivot));
}

// Float addition depends on order. Going by rank, not arrival, gives the same bits in every run.
std::vector<admitted_row> pipeline::rows_by_rank() const {
  auto rows = rows_.all();
  std::ranges::stable_sort(rows, {}, &admitted_row::worker);
  return rows;
}

std::optional<aggregate> pipeline::gather(attendance present) {
  if (is_complete() || divergence_)
    return std::nullopt;
  if (!is_ready(present)) {
    // Without seats, a round is lost when every live worker has sent a non-finite gradient.
    const bool is_lost = std::ssize(non_finite_) >= std::max(1, present.live_workers);
    return is_lost ? std::optional(aggregate{}) : std::nullopt;
  }
  const auto rows = rows_by_rank();
  auto result = open().aggregation.combine(rows, round_);
  result.how = common_settings(rows, aggregation().faulty());
  // The mean staleness, whatever the workers' speeds. Unlike a version, no liar can claim it.
  if (settings_.compensates_momentum)
    result.lag = (present.live_workers - 1.0) / static_cast<double>(rows.size());
  is_short_of_quorum_ = rows_.size() < rule_->gradients_per_update(present.live_workers);
  if (aggregation().is_on() && (!settings_.exchange.has_fragments || result.is_lost()))
    suspect(rows, oddness_of(rows, result.gradient), is_short_of_quorum_);
  return result;
}

void pipeline::suspect(std::span<const admitted_row> rows, std::span<const double> oddness,
                       bool is_overdue) {
  for (size_t index = 0; index < rows.size(); ++index)
    records_.at(rows[index].worker).suspected.add(oddness[index]);
  // If more have missed the deadline than may lie, it is the deadline that is wrong.
  const bool are_few = !settings_.sample && !settings_.is_open &&
                       settings_.workers - rows_.size() <= aggregation().faulty();
  for (int worker = 0; is_overdue && are_few && worker < settings_.workers; ++worker)
    if (!is_seated(worker))
      records_.at(worker).suspected.add(1);
}

std::optional<update_record> pipeline::apply(const aggregate& result) {
  if (!result.is_lost())
    return step(result);
  if (++lost_rounds_ >= lost_rounds_max)
    divergence_ = fmt::format("training diverged at step {}: {} rounds in a row {}", progress(),
                              lost_rounds_max, why_round_is_lost());
  give_up_round();
  return std::nullopt;
}

void pipeline::give_up_round() {
  const auto waiting = rows_.all();
  begin_round(round_ + 1);
  for (const auto& row : waiting) {
    if (auto& record = records_.at(row.worker); rule_->seats_each_once())
      record.kept_seq = record.applied_seq;
    else // Gradients that wait without seats are still good.
      rows_.add(rows_.size(), round_, row);
  }
}

std::string pipeline::why_round_is_lost() const {
  std::vector<std::string> senders;
  for (const auto& row : rows_by_rank())
    if (!row.is_finite())
      senders.push_back(to_string(member::worker(row.worker)));
  if (!aggregation().is_on() || senders.empty() || std::ssize(senders) == rows_.size())
    return fmt::format("had only non-finite gradients or losses; {}", divergence_advice);
  return fmt::format(
      "were lost to non-finite gradients, last from {}; remove those workers, {}, or {}",
      config::listed(senders, "and"),
      std::ssize(senders) > aggregation().faulty() ? "raise aggregation.byzantine"
                                                   : "change aggregation.pivot",
      divergence_advice);
}

void pipeline::credit(const admitted_row& row, bool ends_step) {
  auto& record = records_.at(row.worker);
  record.applied += ends_step ? 1 : 0;
  gradients_ += ends_step ? 1 : 0;
  record.applied_seq = record.kept_seq;
  if (settings_.workers_have_momentum)
    record.momentum = row.gradient;
  if (settings_.compressed.sends_masks)
    record.masks.add(version_ + 1, open().stepper->chosen());
}

double pipeline::scheduled_lr() const {
  std::optional<double> share_done;
  if (const auto& all = settings_.gradients)
    share_done = static_cast<double>(gradients_) / static_cast<double>(*all);
  if (const auto& stream = settings_.streaming; stream && stream->local_steps_in_all)
    share_done = std::min(1.0, static_cast<double>(open().clock) /
                                   static_cast<double>(*stream->local_steps_in_all + 1));
  return fixed_lr_.value_or(
      learning_rate(settings_.optimizer, version_, settings_.steps, share_done));
}

double pipeline::lr_for(const aggregate& result) const {
  return result.how.groups.empty() ? scheduled_lr() : result.how.groups.front().lr;
}

void pipeline::estimate_steps(int64_t gradients_in_step) {
  if (const auto& all = settings_.gradients)
    settings_.steps = version_ + std::max<int64_t>(0, *all - gradients_ + gradients_in_step - 1) /
                                     gradients_in_step;
  if (has_taken_all_local_steps())
    settings_.steps = version_;
}

std::optional<int64_t> pipeline::likely_last_step() const {
  if (const auto& stream = settings_.streaming;
      stream && stream->local_steps_in_all && !is_complete())
    return std::max(version_ + 1,
                    version_ * *stream->local_steps_in_all / std::max<int64_t>(1, clock()));
  return settings_.gradients || has_taken_all_local_steps() ? std::optional(settings_.steps)
                                                            : std::nullopt;
}

bool pipeline::has_taken_all_local_steps() const {
  const auto& stream = settings_.streaming;
  return stream && stream->local_steps_in_all &&
         std::ranges::all_of(
             stages_, [&](const stages& own) { return own.clock >= stream->local_steps_in_all; });
}

bool pipeline::is_last_of_step() const {
  return open_index() + 1 == stages_.size() || has_taken_all_local_steps();
}

std::optional<update_record> pipeline::step(const aggregate& result) {
  auto& own = open();
  const double lr = lr_for(result);
  auto next = server_step(*own.stepper, own.settings, own.codecs, own.model.parameters, result, lr);
  auto buffers = updated(own.model.buffers, result.buffers, buffer_momentum(settings_.local_steps));
  if (!next || !kernels::all_finite(buffers.reals)) {
    divergence_ =
        fmt::format("training diverged at step {}: the update made the model non-finite; {}",
                    version_ + 1, divergence_advice);
    return std::nullopt;
  }
  own.model = {.parameters = std::move(*next), .buffers = std::move(buffers)};
  const bool ends_step = is_last_of_step();
  const int64_t gradients_before = gradients_;
  for (const auto& row : rows_.all())
    if (row.is_finite())
      credit(row, ends_step);
  begin_round(round_ + 1);
  if (!ends_step)
    return std::nullopt;
  set_model(join_fragments());
  examples_ += are_examples_steps_ ? 0 : result.examples;
  lost_rounds_ = 0;
  ++version_;
  estimate_steps(gradients_ - gradients_before);
  return update_record{.step = version_,
                       .examples = examples_,
                       .loss = result.loss,
                       .lr = lr,
                       .last_step = likely_last_step()};
}

void pipeline::diverge(std::string_view how) {
  divergence_ =
      fmt::format("training diverged at step {}: {}; {}", progress(), how, divergence_advice);
}

// -- Rounds ---------------------------------------------------------------------------------------

void pipeline::begin_round(int64_t round) {
  rows_.close(round - 1);
  round_ = round;
  seated_gradients_.clear();
  non_finite_.clear();
}

void pipeline::adopt(weights agreed, int64_t version, int64_t examples) {
  set_model(std::move(agreed));
  version_ = version;
  examples_ = examples;
  begin_round(version + 1);
}

int64_t pipeline::seq_due(int worker) const {
  return rule_->runs_in_rounds() ? round_ : records_.at(worker).last_seq + 1;
}

void pipeline::write_off(int worker) {
  // In rounds there is no need: work for an old version is stale, and for this one it is not.
  if (rule_->runs_in_rounds())
    return;
  auto& record = records_.at(worker);
  ++record.last_seq;
  record.last_outcome = outcome::stale;
  record.is_written_off = true;
  non_finite_.erase(worker);
}

} // namespace starling
