#include <algorithm>
#include <cmath>
#include <utility>

#include <fmt/format.h>

#include <starling/actors/optimizer/schedule.hpp>
#include <starling/actors/pipeline.hpp>
#include <starling/kernels/vector_math.hpp>

namespace starling {
namespace {

/// Keeps the run's count of examples from overflowing.
constexpr int64_t examples_max = int64_t{1} << 31U;

constexpr auto divergence_advice = "lower optimizer.lr, or add optimizer.clip or optimizer.warmup";

} // namespace

pipeline::pipeline(settings given, weights start)
    : settings_(std::move(given)),
      rule_(settings_.make_rule()),
      optimizer_(rule_->make_optimizer(settings_.optimizer)),
      segments_{{.size = start.parameters.size(),
                 .weight_decay = static_cast<float>(settings_.optimizer.weight_decay)}},
      model_(std::move(start)),
      records_(static_cast<size_t>(settings_.workers)) {}

outcome pipeline::judge(const push& message, int live_workers) {
  const int worker = message.head.from.rank;
  auto& record = records_.at(worker);
  outcome result = outcome::duplicate;
  if (!flat_sizes::of(model_).fit(message.gradient, message.buffers) || message.version < 0 ||
      message.examples < 0 || message.examples > examples_max) {
    result = outcome::malformed;
  } else if (message.seq > record.last_seq) {
    result = examine(message, live_workers);
    record.last_seq = message.seq;
    record.last_outcome = result;
    record.is_written_off = false;
  } else if (message.seq == record.last_seq && std::exchange(record.is_written_off, false)) {
    result = outcome::stale;
  }
  if (result != outcome::accepted)
    count_rejection(worker, result);
  return result;
}

outcome pipeline::examine(const push& message, int live_workers) {
  const int worker = message.head.from.rank;
  const int64_t staleness = version_ - message.version;
  const bool in_rounds = rule_->runs_in_rounds();
  if (staleness < 0)
    return outcome::future;
  if (in_rounds && staleness == 0 && has_place_in_round(worker))
    return outcome::duplicate;
  auto gradient = message.gradient.to(model_.parameters.where());
  // The loss overflows long before the gradient does. NaN is a loss that was not reported.
  if (std::isinf(message.loss.value) || !kernels::all_finite(gradient) ||
      !kernels::all_finite(message.buffers.reals)) {
    if (!in_rounds || staleness == 0)
      non_finite_.insert(worker);
    return outcome::non_finite;
  }
  const auto weight = rule_->weigh(staleness, live_workers);
  records_.at(worker).staleness.record(staleness, weight.has_value());
  if (!weight)
    return outcome::stale;
  rows_.push_back({.worker = worker,
                   .weight = *weight,
                   .gradient = std::move(gradient),
                   .buffers = message.buffers,
                   .examples = message.examples,
                   .loss = message.loss.value});
  if (in_rounds)
    placed_.insert(worker);
  has_new_row_ = true;
  lost_rounds_ = 0;
  return outcome::accepted;
}

bool pipeline::has_place_in_round(int worker) const {
  return placed_.contains(worker) || non_finite_.contains(worker);
}

void pipeline::count_rejection(int worker, outcome reason) {
  ++records_.at(worker).rejected[reason];
}

std::optional<update_record> pipeline::advance(int live_workers) {
  if (is_complete() || divergence_)
    return std::nullopt;
  const auto needed = static_cast<size_t>(rule_->gradients_per_update(live_workers));
  // In a round, a non-finite gradient takes its sender's place, so that nobody waits for it.
  // Without rounds, one counts as lost when every live worker has sent such a gradient.
  const bool in_rounds = rule_->runs_in_rounds();
  const bool may_close = std::exchange(has_new_row_, false) || in_rounds;
  const bool ready = may_close && rows_.size() + (in_rounds ? non_finite_.size() : 0) >= needed;
  if (ready && !rows_.empty())
    return apply_rows();
  if (ready || (!in_rounds && std::ssize(non_finite_) >= std::max(1, live_workers)))
    lose_round();
  return std::nullopt;
}

void pipeline::lose_round() {
  ++round_;
  non_finite_.clear();
  if (++lost_rounds_ >= lost_rounds_max)
    divergence_ = fmt::format(
        "training diverged at step {}: {} rounds in a row had only "
        "non-finite gradients or losses; {}",
        version_, lost_rounds_max, divergence_advice);
}

std::optional<update_record> pipeline::apply_rows() {
  // Float addition depends on order. Going by rank, not arrival, gives the same bits in every run.
  auto rows = std::exchange(rows_, {});
  std::ranges::stable_sort(rows, {}, &admitted_row::worker);
  auto mean = mean_of(rows);
  const auto& clip = settings_.optimizer.clip;
  update_record done{.lr = learning_rate(settings_.optimizer, version_, settings_.steps)};
  auto next =
      optimizer_->step({.theta = model_.parameters,
                        .gradient = mean.gradient,
                        .segments = segments_,
                        .lr = done.lr,
                        .gradient_factor = clip ? kernels::clip_factor(mean.gradient, *clip) : 1.0F,
                        .scale = static_cast<float>(mean.scale)});
  auto buffers = updated(model_.buffers, mean.buffers);
  if (!next || !kernels::all_finite(buffers.reals)) {
    divergence_ = fmt::format(
        "training diverged at step {}: the update made the model "
        "non-finite; {}",
        version_ + 1, divergence_advice);
    return std::nullopt;
  }
  model_ = {.parameters = std::move(*next), .buffers = std::move(buffers)};
  for (const auto& row : rows) {
    auto& record = records_.at(row.worker);
    ++record.applied;
    if (settings_.workers_have_momentum)
      record.momentum = row.gradient;
    examples_ += row.examples;
    done.loss += row.loss / static_cast<double>(rows.size());
  }
  ++round_;
  placed_.clear();
  non_finite_.clear();
  done.step = ++version_;
  done.examples = examples_;
  return done;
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
