#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include <starling/kernels/operations.hpp>

// The CUDA back end. All its work on a GPU goes, in the order of the calls, on one stream of its
// own. A function waits for that stream only if it gives a result to the host. Any thread may call,
// and keeps its current device. A failure throws a `failure`, that of a kernel at the next wait.

namespace starling::kernels::cuda {

/// How many GPUs the kernels can use: none without a driver, or in a build without nvcc.
int device_count();

/// Why the kernels do not work on this GPU, or nothing if they do. The first call for a GPU runs a
/// few kernels there and compares their results with the CPU's. It never throws.
std::string obstacle(device where);

// These order Starling's work on a GPU with an application's `cudaStream_t` there, of which 0 is
// the legacy default stream. Neither blocks the host. Both refuse a stream that captures a graph.

/// Starling's later work waits for what is on `stream` now.
void wait_for(device where, uintptr_t stream);
/// Later work on `stream` waits for what Starling has queued. That goes before a write to a new
/// tensor too, since queued work may still read the memory's last contents.
void make_wait(device where, uintptr_t stream);

/// Blocks until the work queued so far on every GPU is done.
void drain();

// For the pool. An allocation gives null if there is no room, and a release waits for the whole
// GPU.
void* allocate(size_t bytes, device where);
void release(void* block, device where);
void* allocate_pinned(size_t bytes, device user);
void release_pinned(void* block, device user);

/// It waits only if `to` is host memory, which should be pinned.
void copy(void* to, device to_device, const void* from, device from_device, size_t bytes);
void clear(void* block, size_t bytes, device where);

bool run(const std::vector<pass>& passes, device where);
void run_unchecked(const pass& work, device where);
/// Of each of the `rows` runs of `size` values.
std::vector<double> squared_norms(const float* values, size_t rows, size_t size, device where);

} // namespace starling::kernels::cuda
