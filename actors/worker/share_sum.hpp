#pragma once

#include <array>
#include <optional>

#include <starling/actors/algorithms/aggregation/rows.hpp>
#include <starling/actors/protocol/trainer.hpp>

namespace starling {

/// Adds up the batches of a worker's share of a global batch.
struct share_sum {
  batch_share left; ///< Its `slot` is that of the batch that is being computed.
  weights values;   ///< These two go with each further batch.
  std::optional<loop_brief> brief;
  admitted_row mean;

  void add(const contribution& batch) {
    left.slot += left.stride;
    if (batch.gradient.empty())
      return;
    const std::array rows{mean, admitted_row{.gradient = batch.gradient,
                                             .buffers = batch.buffers,
                                             .examples = batch.examples,
                                             .loss = batch.loss}};
    const auto sum = mean_of(rows);
    mean = {.gradient = sum.gradient,
            // A loop's buffers have seen all its batches already.
            .buffers = batch.loop ? batch.buffers : sum.buffers,
            .examples = sum.examples,
            .loss = sum.loss,
            .how = mean.is_finite() ? step_settings::common(std::array{mean.how, batch.how})
                                    : batch.how};
  }

  /// Makes the contribution for the last batch that for the whole share.
  void complete(contribution& last) const {
    last.gradient = mean.gradient;
    last.buffers = mean.buffers;
    last.examples = mean.examples;
    last.loss = mean.loss;
    last.how = mean.how;
    if (last.loop)
      last.loop->is_idle = !mean.is_finite();
  }
};

} // namespace starling
