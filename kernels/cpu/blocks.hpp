#pragma once

#include <algorithm>
#include <cstddef>

// Threads share out blocks of a fixed size, so that their number changes no result.

namespace starling::kernels::cpu {

constexpr size_t block_size = 1U << 16U;
/// Below this, waking other threads costs more than they save, and takes cores from the trainers.
constexpr size_t threaded_size_min = 1U << 20U;

inline size_t blocks_in(size_t size) {
  return (size + block_size - 1) / block_size;
}

/// Calls `work(first, last)` for each block of 0..size-1.
template <class Work>
void for_each_block(size_t size, Work work) {
  const auto do_block = [&](size_t block) {
    work(block * block_size, std::min(size, (block + 1) * block_size));
  };
  const size_t blocks = blocks_in(size);
  if (size < threaded_size_min) {
    for (size_t block = 0; block < blocks; ++block)
      do_block(block);
    return;
  }
#pragma omp parallel for schedule(dynamic, 4)
  for (size_t block = 0; block < blocks; ++block)
    do_block(block);
}

} // namespace starling::kernels::cpu
