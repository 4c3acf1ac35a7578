#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

// Kernels as translate_ptx.py writes them, and the threads that run them.

namespace starling::test::gpu_mock {

constexpr uint32_t warp_size = 32;

struct extent {
  uint32_t x = 0;
  uint32_t y = 0;
};

/// What the threads of a block have in common.
struct block {
  int gpu = 0;
  extent grid;
  extent index;
  uint32_t threads = 0;
  std::span<std::byte> parameters;
  std::span<std::byte> shared;
  /// What each lane of the running warp gave to its last shuffle or vote.
  std::array<uint32_t, warp_size> offers{};
};

struct thread {
  enum class status : uint8_t { ready, waits_for_warp, waits_for_block, finished };

  uint32_t lane() const { return index % warp_size; }

  void wait_for_block() { state = status::waits_for_block; }

  void wait_for_warp(uint32_t lanes, uint32_t value) {
    state = status::waits_for_warp;
    mask = lanes;
    offer = value;
  }

  block* home = nullptr;
  uint32_t index = 0;
  std::span<std::byte> local;
  uint64_t* registers = nullptr;
  int resume_at = 0;
  status state = status::ready;
  uint32_t mask = 0; ///< The lanes that take part in its shuffle or vote.
  uint32_t offer = 0;
};

struct kernel {
  struct parameter {
    size_t offset;
    size_t bytes;
  };

  const char* name;
  /// Runs a thread until it ends, or must wait for others. The next call goes on from there.
  void (*resume)(thread&);
  std::vector<parameter> parameters;
  size_t parameter_bytes;
  size_t shared_bytes;
  size_t local_bytes;
  size_t saved_registers; ///< Zero if its threads never wait.
};

std::vector<kernel> translated_kernels();

/// Runs the blocks one after the other, in the order of their indices.
void run_grid(const kernel& code, int gpu, extent grid, uint32_t threads,
              std::span<std::byte> parameters);

} // namespace starling::test::gpu_mock
