#pragma once

#include <algorithm>
#include <cstdint>

// A model's age is the training that it holds, in steps. A step counts for the share of the peer's
// neighbours that were there, and mixing averages ages as it does models. A peer's step cannot
// serve as the measure: a peer that skips ahead has the run's step, but not its training.

namespace starling::gossip {

/// Whether a model is so far behind a `fresh` one that mixing the two would undo training. The
/// margin of 8 to 32 steps is what healthy peers differ by early in a run of so many `steps`.
constexpr bool is_stale(double age, double fresh, int64_t steps) {
  const auto margin = static_cast<double>(std::clamp<int64_t>(steps / 30, 8, 32));
  return fresh - age > std::max(margin, fresh / 10);
}

/// An age from another peer, which may be any bits, as a finite number that is not negative.
constexpr double age_in(double claimed) {
  return claimed > 0 ? std::min(claimed, 1e18) : 0;
}

} // namespace starling::gossip
