#pragma once

#include <starling/kernels/sketch.hpp>
#include <starling/kernels/sketch_math.hpp>

// The CPU back end's Count Sketch, under the terms of backend.hpp. A cell adds up its values in
// float32, in the order of their indices.

namespace starling::kernels::cpu {

void sketch(const float* values, const sketch_shape& shape, const sketch_hash& hash, float* table);
void estimates(const float* table, const sketch_shape& shape, const sketch_hash& hash, float* out);

} // namespace starling::kernels::cpu
