#pragma once

#include <starling/actors/algorithms/aggregation/rows.hpp>
#include <starling/actors/algorithms/optimizers/optimizer.hpp>
#include <starling/actors/algorithms/training_settings.hpp>

namespace starling {

/// Clips, decays and steps. Returns the new parameters, or nothing if they overflowed.
std::optional<tensor> server_step(optimizer& stepper, const training_settings& settings,
                                  const compression& codecs, const tensor& parameters,
                                  const aggregate& result, double lr);

} // namespace starling
