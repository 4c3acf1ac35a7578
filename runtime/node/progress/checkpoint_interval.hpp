#pragma once

#include <starling/actors/protocol/event.hpp>
#include <starling/config/cluster.hpp>

namespace starling {

struct plan;

/// When the next checkpoint is due: as run.checkpoint_every says, or else so that checkpoints take
/// about 1% of the time.
class checkpoint_interval {
public:
  static constexpr duration shortest = std::chrono::seconds(30);
  static constexpr duration longest = std::chrono::minutes(10);

  /// For each checkpoint of the run, this machine writes so many `files`.
  checkpoint_interval(config::interval given = {}, int files = 1) : given_(given), files_(files) {}

  /// For a process on a machine that runs the nodes in `beside`, its own included.
  static checkpoint_interval of_process(const plan& run, const std::vector<config::node>& beside);

  /// One server's or peer's checkpoint has taken so long to save.
  void note_cost(duration cost);

  bool is_due(moment last, moment now) const;

private:
  config::interval given_;
  int files_;
  duration by_cost_ = shortest;
  std::optional<duration> last_cost_;
};

} // namespace starling
