#pragma once

#include <cstddef>

#include <starling/kernels/device.hpp>
#include <starling/kernels/sketch_math.hpp>

// The CUDA back end's Count Sketch, under the terms of backend.hpp. Estimates have the CPU's bits.
// A table has the same bits at every run, but is rounded otherwise than on the CPU.

namespace starling::kernels::cuda {

void sketch(const float* values, size_t size, const sketch_hash& hash, float* table, device where);
void estimates(const float* table, const sketch_hash& hash, float* out, size_t size, device where);

} // namespace starling::kernels::cuda
