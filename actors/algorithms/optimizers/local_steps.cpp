#include <array>
#include <limits>

#include <starling/actors/algorithms/aggregation/rows.hpp>
#include <starling/actors/algorithms/optimizers/local_steps.hpp>
#include <starling/actors/algorithms/optimizers/schedule.hpp>

namespace starling {

local_steps::local_steps(config::worker_table keys, const trained_tensors& parts, int64_t round,
                         int64_t rounds, weights start, saved_state optimizer)
    : keys_(std::move(keys)),
      parts_(parts),
      round_(round),
      rounds_(rounds),
      current_(std::move(start)),
      state_(std::move(optimizer)),
      optimizer_(make_optimizer(keys_.optimizer)) {}

std::optional<contribution> local_steps::take(const contribution& computed) {
  const auto& inner = keys_.optimizer;
  const auto& gradient = computed.gradient;
  if (taken() == 0) { // Only now is the trainer's device known.
    start_ = current_.parameters = current_.parameters.to(gradient.where());
    optimizer_->restore(state_, start_);
  }
  const double lr =
      learning_rate(inner, round_ * keys_.local_steps + taken(), rounds_ * keys_.local_steps);
  auto next = own_step(*optimizer_, inner, parts_, computed.how,
                       {.theta = current_.parameters, .gradient = gradient, .lr = lr});
  tally_.add(computed);
  if (!next || std::isinf(computed.loss)) {
    tally_.total.gradient = kernels::scaled(std::numeric_limits<float>::quiet_NaN(), start_);
    return tally_.total;
  }
  current_.parameters = std::move(*next);
  if (taken() < keys_.local_steps)
    return std::nullopt;
  tally_.total.gradient =
      kernels::weighted_sum(std::array<kernels::term, 2>{{{1, start_}, {-1, current_.parameters}}});
  optimizer_->save(state_ = {});
  return tally_.total;
}

// The buffers are averaged so that the server, blending them in once, gets what it would have from
// each batch in turn.
void step_tally::add(const contribution& computed) {
  ++steps;
  total.buffers = steps == 1 ? computed.buffers
                             : updated(total.buffers, computed.buffers,
                                       buffer_momentum(1) / buffer_momentum(steps));
  total.how =
      steps == 1 ? computed.how : step_settings::common(std::array{total.how, computed.how});
  total.examples += computed.examples;
  total.loss += (computed.loss - total.loss) / static_cast<double>(steps);
  total.took += computed.took;
}

} // namespace starling
