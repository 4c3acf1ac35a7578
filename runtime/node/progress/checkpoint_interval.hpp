#pragma once

#include <starling/actors/protocol/observer.hpp>

namespace starling {

struct plan;

/// When the next checkpoint is due: as run.checkpoint_every says, or else so that checkpoints take
/// about 1% of the time.
class checkpoint_interval {
public:
  static constexpr duration shortest = std::chrono::seconds(30);
  static constexpr duration longest = std::chrono::minutes(10);

  /// Each checkpoint of the run has one machine write so many `files`.
  checkpoint_interval(config::interval given = {}, int files = 1) : given_(given), files_(files) {}

  /// For a process that hosts these nodes, and may have all the others `beside` it.
  static checkpoint_interval of_process(const plan& run, const std::vector<config::node>& hosted,
                                        bool has_all_beside);
  static checkpoint_interval of_simulation(const plan& run);

  /// What saving `state` takes in a simulation, where no real clock may decide anything.
  static duration modelled_cost(const saved_state& state);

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
