#pragma once

#include <deque>

#include <starling/actors/server/data_cursor.hpp>
#include <starling/kernels/weights.hpp>

namespace starling {

/// The result of a round, which every replica applies.
struct commit {
  int64_t round = 0;
  weights aggregate;      ///< The encoded gradient, and the buffers. Empty if the round was lost.
  tensor unused_tensors;  ///< As `step_settings` encodes them.
  int64_t data_epoch = 0; ///< As in `loop_brief`.
  // Where the run was before this round.
  data_cursor::mark data;
  int64_t examples = 0;
};

/// The last commits, for the replicas that have yet to apply them.
class commit_log {
public:
  /// Null if it has been dropped, or is yet to come.
  const commit* find(int64_t round) const {
    if (commits_.empty() || round < commits_.front().round || round > commits_.back().round)
      return nullptr;
    return &commits_[static_cast<size_t>(round - commits_.front().round)];
  }

  /// If so, the next commit drops the oldest. A few fit however large they are, since a state takes
  /// as long to travel as a few aggregates do.
  bool is_full() const {
    return commits_.size() >= commits_max ||
           (commits_.size() >= commits_min &&
            commits_.size() * commits_.back().aggregate.parameters.size_bytes() >= bytes_max);
  }

  /// Its round must follow the last one's.
  void add(commit next) {
    if (is_full())
      commits_.pop_front();
    commits_.push_back(std::move(next));
  }

  void drop_before(int64_t round) {
    while (!commits_.empty() && commits_.front().round < round)
      commits_.pop_front();
  }

private:
  static constexpr size_t commits_min = 4;
  static constexpr size_t commits_max = 256;
  static constexpr size_t bytes_max = size_t{256} << 20U;

  std::deque<commit> commits_;
};

} // namespace starling
