#include <algorithm>
#include <bit>
#include <string>

#include <starling/kernels/invariant.hpp>
#include <starling/kernels/random.hpp>
#include <starling/runtime/node/workload/shards.hpp>

namespace starling {
namespace {

// A Feistel network permutes the numbers below a power of four. Applying it until the result is a
// row again (Black and Rogaway's cycle walking) permutes the rows, with no table for each worker.
int64_t shuffled(int64_t place, int64_t rows, uint64_t key) {
  constexpr uint64_t rounds = 6;
  const auto size = static_cast<uint64_t>(rows);
  const auto half_bits = static_cast<unsigned>(std::bit_width(size) + 1) / 2;
  const uint64_t half_mask = (uint64_t{1} << half_bits) - 1;
  auto number = static_cast<uint64_t>(place);
  do {
    for (uint64_t round = 0; round < rounds; ++round) {
      const uint64_t low = number & half_mask;
      const uint64_t mixed =
          (number >> half_bits) ^ (scramble(key + low * rounds + round) & half_mask);
      number = low << half_bits | mixed;
    }
  } while (number >= size);
  return static_cast<int64_t>(number);
}

} // namespace

shards::shards(int64_t examples, int workers, int64_t batch_size, uint64_t seed)
    : examples_(examples), workers_(workers), batch_size_(batch_size), seed_(seed) {
  invariant(workers > 0 && examples >= workers && batch_size > 0, "no shard or batch is empty");
}

int64_t shards::batches_per_epoch() const {
  return std::max<int64_t>(1, examples_ / workers_ / batch_size_);
}

int64_t shards::shard_size(int rank) const {
  return (examples_ + rank) / workers_;
}

int64_t shards::batches_of(int rank) const {
  return fixed_ ? std::max<int64_t>(1, std::ssize(fixed_->at(rank)) / batch_size_)
                : batches_per_epoch();
}

void shards::fix(std::vector<std::vector<int64_t>> rows) {
  fixed_ = std::make_shared<std::vector<std::vector<int64_t>>>(std::move(rows));
}

std::vector<int64_t> shards::fixed_batch(int rank, int64_t position) const {
  const auto& own = fixed_->at(rank);
  const int64_t batches = batches_of(rank);
  const auto pass = static_cast<uint64_t>(position / batches);
  const uint64_t key = random_stream(seed_, "shuffle of " + std::to_string(rank), pass).bits();
  int64_t index = position % batches * batch_size_;
  std::vector<int64_t> rows(std::min(static_cast<size_t>(batch_size_), own.size()));
  for (auto& next : rows)
    next = own[shuffled(index++, std::ssize(own), key)];
  return rows;
}

std::vector<int64_t> shards::batch(int rank, int64_t position) const {
  if (fixed_)
    return fixed_batch(rank, position);
  const auto epoch = static_cast<uint64_t>(position / batches_per_epoch());
  const uint64_t key = random_stream(seed_, "shuffle", epoch).bits();
  int64_t index = position % batches_per_epoch() * batch_size_;
  std::vector<int64_t> rows(static_cast<size_t>(std::min(batch_size_, shard_size(rank))));
  for (auto& next : rows) {
    // The examples that are left over go to the last workers.
    const int64_t left_over = examples_ - (workers_ - rank);
    next = shuffled(index < examples_ / workers_ ? index * workers_ + rank : left_over, examples_,
                    key);
    ++index;
  }
  return rows;
}

} // namespace starling
