#pragma once

#include <cstdint>

#include <starling/config/cluster.hpp>

namespace starling {

/// The learning rate of the update that is applied to `version`, in a run of `steps` updates.
/// Warm-up rises in equal parts to the full rate; `cosine` and `linear` then fall to zero over the
/// steps that are left. Where steps differ in size, `share_done` says how far they have fallen.
double learning_rate(const config::optimizer_table& settings, int64_t version, int64_t steps,
                     std::optional<double> share_done = {});

} // namespace starling
