#pragma once

#include <deque>

#include <starling/actors/server/data_cursor.hpp>
#include <starling/kernels/weights.hpp>

namespace starling {

/// How far the run has come through its data.
struct run_place {
  int64_t examples = 0;
  data_cursor::mark data;

  tensor encode() const {
    auto numbers = data.packed();
    numbers.push_back(examples);
    return tensor::of(numbers);
  }

  static std::optional<run_place> decode(const tensor& encoded) {
    const auto numbers = numbers_in(encoded);
    if (numbers.empty() || numbers.back() < 0 || numbers.back() > INT64_MAX / 2)
      return std::nullopt;
    auto data = data_cursor::mark::unpack(numbers.first(numbers.size() - 1));
    return data ? std::optional(run_place{numbers.back(), std::move(*data)}) : std::nullopt;
  }
};

/// The result of a round, which every replica applies.
struct commit {
  int64_t round = 0;
  weights aggregate;      ///< The encoded gradient, and the buffers. Empty if the round was lost.
  tensor unused_tensors;  ///< As `step_settings` encodes them.
  int64_t data_epoch = 0; ///< These two are as in `loop_brief`.
  int merged = 0;
  bool is_given_up = false;  ///< A share of its global batch was lost, so all do theirs again.
  int64_t attempt = 0;       ///< Of the exchange in fragments, if it came of one.
  bool lacks_values = false; ///< Only the workers of that exchange have them.
  tensor place;              ///< The `run_place` before this round.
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

  /// Whether any replica could replay the commits from this round on.
  bool has_values_from(int64_t round) const { return round > last_without_values_; }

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
    last_without_values_ = next.lacks_values ? next.round : last_without_values_;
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
  int64_t last_without_values_ = -1;
};

} // namespace starling
