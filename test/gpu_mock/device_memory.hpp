#pragma once

#include <cstddef>
#include <cstdint>

// The memory of the mock GPUs. Its addresses lie in pages that nothing may access, so the host gets
// SIGSEGV if it follows one. The contents are elsewhere, and only `contents_at` leads there.

namespace starling::test::gpu_mock {

/// Null if the block is larger than the mock can address. Each of its floats starts as a NaN.
void* allocate_on(int gpu, size_t bytes);
void free_on_gpu(void* block);
size_t bytes_allocated_on(int gpu);

/// The GPU of the block at `address`, or -1 for host memory.
int gpu_holding(const void* address);

/// Faults unless the bytes lie within one block on that GPU.
std::byte* contents_at(uintptr_t address, size_t bytes, int gpu);

} // namespace starling::test::gpu_mock
