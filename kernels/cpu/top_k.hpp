#pragma once

#include <span>

#include <starling/kernels/sparse.hpp>

namespace starling::kernels::cpu {

/// As in sparse.hpp, but what is not finite just counts as largest. k is in 1..size.
sparse_vector top_k(std::span<const float> values, size_t k);

} // namespace starling::kernels::cpu
