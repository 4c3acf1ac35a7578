#pragma once

#include <cmath>
#include <limits>
#include <map>
#include <optional>
#include <utility>

#include <fmt/format.h>

#include <starling/actors/protocol/stream_messages.hpp>

namespace starling {

/// Follows how long the workers' rounds and delays are, and says when they have changed.
class stream_log {
public:
  void note(member worker, const stream_effort& effort) {
    auto& own = sums_[worker];
    ++own.pushes;
    own.steps += static_cast<double>(effort.steps);
    own.delay += static_cast<double>(effort.delay);
  }

  /// Call it after each step.
  std::optional<std::string> take_news() {
    figures now{.fewest = std::numeric_limits<double>::max()};
    for (const auto& [worker, own] : std::exchange(sums_, {})) {
      now.fewest = std::min(now.fewest, own.steps / own.pushes);
      if (own.steps / own.pushes > now.most)
        now = {now.fewest, own.steps / own.pushes, own.delay / own.pushes};
    }
    const auto last = std::exchange(last_, now);
    // One odd step, such as one in which a worker has died, is no news.
    if (now.most == 0 || now.differs_from(last) || !now.differs_from(told_))
      return std::nullopt;
    told_ = now;
    const auto slowest = std::round(now.fewest) < std::round(now.most)
                             ? fmt::format(" ({:.0f} at the slowest worker)", now.fewest)
                             : "";
    return fmt::format("has rounds of {:.0f} local steps{}, and a delay of {:.0f}", now.most,
                       slowest, now.delay);
  }

private:
  struct sum {
    double pushes = 0;
    double steps = 0;
    double delay = 0;
  };

  struct figures {
    double fewest = 0;
    double most = 0;
    double delay = 0; ///< Of the worker with the most.

    bool differs_from(const figures& other) const {
      const auto differ = [](double a, double b) { return a > 1.4 * b + 2 || b > 1.4 * a + 2; };
      return other.most == 0 || differ(most, other.most) || differ(fewest, other.fewest) ||
             differ(delay, other.delay);
    }
  };

  std::map<member, sum> sums_;
  figures last_;
  figures told_;
};

} // namespace starling
