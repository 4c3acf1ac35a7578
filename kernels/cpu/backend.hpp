#pragma once

#include <cstddef>
#include <string_view>

#include <starling/kernels/operations.hpp>

// The CPU back end: the best SIMD instructions that the processor has, on as many threads as OpenMP
// gives the caller. Neither choice changes a bit of any result.

namespace starling::kernels::cpu {

/// The instruction set in use, such as "AVX2".
std::string_view instruction_set();

bool run(const operation& work, size_t begin, size_t end);
double squared_norm(const float* values, size_t size);

} // namespace starling::kernels::cpu
