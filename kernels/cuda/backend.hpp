#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

#include <starling/kernels/operations.hpp>

// The CUDA back end. All of it runs on a device's default stream, as LibTorch's operators do unless
// told otherwise, so neither needs an event to wait for the other. A failure throws.

namespace starling::kernels::cuda {

/// How many GPUs the kernels can use: none without a driver, or in a build without nvcc.
int device_count();

/// Why the kernels do not work on this GPU, or nothing if they do. The first call for a GPU runs a
/// few kernels there and compares their results with the CPU's. It never throws.
std::string obstacle(device where);

// These order Starling's work on a GPU with an application's `cudaStream_t` there, of which 0 is
// the legacy default stream. Neither blocks the host.

/// Starling's later work waits for what is on `stream` now.
void wait_for(device where, uintptr_t stream);
/// Later work on `stream` waits for what Starling has queued.
void make_wait(device where, uintptr_t stream);

void* allocate(size_t bytes, device where);
void release(void* block);
void copy(void* to, device to_device, const void* from, device from_device, size_t bytes);

bool run(const operation& work, size_t begin, size_t end, device where);
double squared_norm(const float* values, size_t size, device where);

} // namespace starling::kernels::cuda
