#pragma once

#include <starling/actors/algorithms/codecs/gradient_filter.hpp>
#include <starling/actors/algorithms/mixing/model_age.hpp>
#include <starling/actors/algorithms/mixing/peer_counters.hpp>
#include <starling/actors/algorithms/optimizers/contribution.hpp>
#include <starling/actors/algorithms/optimizers/optimizer.hpp>

namespace starling::gossip {

/// A peer's own model, and its optimizer. Mixing replaces the parameters and leaves the rest.
class peer_model {
public:
  /// So many gradients in a row that are not finite mean that the peer has diverged.
  static constexpr int skipped_max = 10;

  peer_model(config::optimizer_table optimizer, const config::worker_table& filter, int64_t steps,
             weights start, trained_tensors parts = {});

  weights values;
  /// Push-sum's w. The parameters are always its x/w, so that a share needs no copy.
  double weight = 1;
  int64_t step = 0;               ///< Where the run is: the schedule goes by it.
  std::optional<double> fixed_lr; ///< In place of the schedule.
  std::vector<int64_t> counts;    ///< Under `adpsgd`: the steps of each peer, as far as is known.
  double age = 0;                 ///< As in model_age.hpp.
  double buffers_age = 0;         ///< The model's age at the batches that the buffers remember.
  double step_length = 0;         ///< Under `clipped_gossip`: the mean length of its recent steps.
  bool is_mixing = true;          ///< False while gossip is switched off.
  peer_counters counters;

  device where() const { return values.parameters.where(); }
  double lr() const;

  /// The length of the run.
  int64_t steps() const { return steps_; }
  /// Moves on to a later step, or to the end.
  void skip_to(int64_t later) { step = std::clamp(later, step, steps_); }

  bool is_stale(double some_age, double fresh_age) const {
    return gossip::is_stale(some_age, fresh_age, steps_);
  }
  /// Whether this peer should copy a model of that age, rather than mix with it.
  bool is_behind(double their_age) const { return is_mixing && is_stale(age, their_age); }

  /// Takes a batch's buffers and loss, and returns its gradient after [worker]'s clip and momentum.
  /// That is empty, and has been counted, if any of it is not finite.
  tensor accept(const contribution& computed);

  /// An optimizer step on x, with a gradient that is finite or empty.
  void descend(const tensor& gradient);

  /// A neighbour's vector on this device. Empty, and counted, if it is not sound.
  tensor screen(const tensor& theirs);
  void count_rejection(outcome reason);

  /// Forgets the momentum, which led elsewhere, and takes these parameters.
  void start_over(tensor parameters, double their_age);

  /// The mean since the last call.
  double take_loss();
  double last_loss() const { return last_loss_; }

  void diverge(std::string_view how);
  /// Why it cannot go on, if so.
  const std::optional<std::string>& divergence() const { return divergence_; }

  saved_state save() const;
  /// Throws `std::runtime_error` if the state is not of this model.
  void restore(const saved_state& in);

private:
  config::optimizer_table keys_;
  int64_t steps_;
  trained_tensors parts_;
  step_settings how_; ///< Of the last gradient.
  std::unique_ptr<optimizer> optimizer_;
  gradient_filter filter_;
  shared_codec plain_;
  carry carry_;
  double last_loss_ = std::numeric_limits<double>::quiet_NaN();
  double loss_sum_ = 0;
  int64_t losses_ = 0;
  int skipped_ = 0;
  std::optional<std::string> divergence_;
};

} // namespace starling::gossip
