#pragma once

#include <algorithm>
#include <optional>
#include <vector>

#include <starling/actors/protocol/loop_messages.hpp>

namespace starling {

/// Who computes which batches of a round's global batch. The shares are fixed when the round opens.
/// If one of them can no longer come, the round is given up, and the next has the same batches.
class batch_shares {
public:
  /// Some `workers` get no share if there are more than `batches`.
  void open(int64_t round, int64_t global_batch, std::vector<member> workers, int64_t batches) {
    round_ = round;
    global_batch_ = global_batch;
    holders_ = std::move(workers);
    holders_.resize(std::min(holders_.size(), static_cast<size_t>(batches)));
    is_broken_ = holders_.empty();
  }

  int64_t round() const { return round_; }

  const std::vector<member>& holders() const { return holders_; }

  std::optional<batch_share> of(member worker, int64_t round) const {
    const auto place = std::ranges::lower_bound(holders_, worker);
    if (round != round_ || place == holders_.end() || *place != worker)
      return std::nullopt;
    return batch_share{global_batch_, place - holders_.begin(), std::ssize(holders_)};
  }

  /// The worker's share will not come, if it has one.
  void write_off(member worker) { is_broken_ |= of(worker, round_).has_value(); }

  bool is_broken() const { return is_broken_; }

private:
  int64_t round_ = 0;
  int64_t global_batch_ = 0;
  std::vector<member> holders_; ///< By rank.
  bool is_broken_ = false;
};

} // namespace starling
