#pragma once

#include <span>
#include <vector>

// Small steps that several stages share.

namespace starling::robust {

/// The places of the `count` least scores, from the least up. A tie goes to the earlier place.
std::vector<int> least(std::span<const double> scores, int count);

/// The middle one of these lengths, or the lower of two. While most rows are honest, it is no
/// longer than an honest one, which makes it a radius that no liar can widen.
double median_length(std::span<const double> squared_lengths);

/// The factor, at most 1, that shortens a vector of this squared norm to `norm_max`.
double clipping_factor(double squared_norm, double norm_max);

} // namespace starling::robust
