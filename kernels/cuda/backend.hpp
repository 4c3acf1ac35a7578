#pragma once

#include <cstddef>

#include <starling/kernels/operations.hpp>

// The CUDA back end. All of it runs on a device's default stream, as LibTorch's operators do unless
// told otherwise, so neither needs an event to wait for the other. A failure throws.

namespace starling::kernels::cuda {

/// How many GPUs the kernels can use: none without a driver, or in a build without nvcc.
int device_count();

void* allocate(size_t bytes, device where);
void release(void* block);
void copy(void* to, device to_device, const void* from, device from_device, size_t bytes);

bool run(const operation& work, size_t begin, size_t end, device where);
double squared_norm(const float* values, size_t size, device where);

} // namespace starling::kernels::cuda
