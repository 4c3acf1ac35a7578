#pragma once

#include <cstdint>
#include <memory>
#include <vector>

namespace starling {

/// Deals the training set to the workers, afresh each epoch, in disjoint shards that cover it and
/// differ in size by at most one. A batch is a function of the seed, the rank and its position, so
/// there is no state to keep, save or agree on.
class shards {
public:
  /// There must be an example for each worker.
  shards(int64_t examples, int workers, int64_t batch_size, uint64_t seed);

  /// From now on each worker keeps these rows, at least one, and shuffles them for each pass.
  void fix(std::vector<std::vector<int64_t>> rows);

  /// Of a shard of the mean size. A short last batch is dropped, unless it is the only one.
  int64_t batches_per_epoch() const;

  /// Of all the workers, in an epoch.
  int64_t batches_in_all() const { return workers_ * batches_per_epoch(); }

  /// In one pass over a worker's own shard.
  int64_t batches_of(int rank) const;

  /// The rows of a worker's batch. `position` counts from 0 and runs on through the epochs.
  std::vector<int64_t> batch(int rank, int64_t position) const;

private:
  int64_t shard_size(int rank) const;
  std::vector<int64_t> fixed_batch(int rank, int64_t position) const;

  int64_t examples_;
  int workers_;
  int64_t batch_size_;
  uint64_t seed_;
  std::shared_ptr<const std::vector<std::vector<int64_t>>> fixed_;
};

} // namespace starling
