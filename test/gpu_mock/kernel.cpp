#include <algorithm>

#include <starling/test/gpu_mock/fault.hpp>
#include <starling/test/gpu_mock/kernel.hpp>

namespace starling::test::gpu_mock {
namespace {

using status = thread::status;

/// Runs each lane that can run, and returns the mask of those that then wait for their warp.
uint32_t run_lanes(const kernel& code, std::span<thread> warp) {
  uint32_t waiting = 0;
  for (thread& next : warp) {
    if (next.state == status::ready) {
      next.state = status::finished; // Unless it says otherwise.
      code.resume(next);
    }
    if (next.state == status::waits_for_warp)
      waiting |= 1U << next.lane();
  }
  return waiting;
}

/// Runs until each lane has finished or waits for the block.
void run_warp(const kernel& code, std::span<thread> warp) {
  while (const uint32_t waiting = run_lanes(code, warp)) {
    for (thread& next : warp) {
      if (next.state != status::waits_for_warp)
        continue;
      if (next.mask != waiting)
        fault("the lanes at a shuffle or a vote are not those of its mask");
      next.home->offers[next.lane()] = next.offer;
      next.state = status::ready;
    }
  }
}

/// Lets the threads pass their barrier, and returns whether any was at one.
bool open_barrier(std::span<thread> threads) {
  int barrier = 0;
  for (thread& next : threads) {
    if (next.state != status::waits_for_block)
      continue;
    if (barrier != 0 && barrier != next.resume_at)
      fault("the threads of a block wait at different barriers");
    barrier = next.resume_at;
    next.state = status::ready;
  }
  return barrier != 0;
}

void run_block(const kernel& code, std::span<thread> threads) {
  for (thread& next : threads) {
    next.state = status::ready;
    next.resume_at = 0;
  }
  do {
    for (size_t first = 0; first < threads.size(); first += warp_size)
      run_warp(code, threads.subspan(first, std::min<size_t>(warp_size, threads.size() - first)));
  } while (open_barrier(threads));
}

} // namespace

void run_grid(const kernel& code, int gpu, extent grid, uint32_t threads,
              std::span<std::byte> parameters) {
  std::vector<std::byte> shared(code.shared_bytes);
  const size_t local_stride = (code.local_bytes + 15) / 16 * 16;
  std::vector<std::byte> local(threads * local_stride);
  std::vector<uint64_t> registers(threads * code.saved_registers);
  block home{
      .gpu = gpu, .grid = grid, .threads = threads, .parameters = parameters, .shared = shared};
  std::vector<thread> all(threads);
  for (uint32_t index = 0; index < threads; ++index)
    all[index] = {.home = &home,
                  .index = index,
                  .local = std::span(local).subspan(index * local_stride, code.local_bytes),
                  .registers = registers.data() + index * code.saved_registers};
  blame(code.name);
  for (home.index.y = 0; home.index.y < grid.y; ++home.index.y) {
    for (home.index.x = 0; home.index.x < grid.x; ++home.index.x) {
      std::ranges::fill(shared, std::byte{0xFF}); // A block must not rely on what the last left.
      run_block(code, all);
    }
  }
  blame(nullptr);
}

} // namespace starling::test::gpu_mock
