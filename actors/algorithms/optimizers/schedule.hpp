#pragma once

#include <cstdint>

#include <starling/config/cluster.hpp>

namespace starling {

/// The learning rate of the update that is applied to `version`, in a run of `steps` updates.
/// Warm-up rises in equal parts to the full rate; `cosine` and `linear` then fall to zero over the
/// steps that are left.
double learning_rate(const config::optimizer_table& settings, int64_t version, int64_t steps);

} // namespace starling
