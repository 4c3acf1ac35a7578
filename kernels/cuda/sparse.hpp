#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include <starling/kernels/chunk.hpp>
#include <starling/kernels/device.hpp>

// The CUDA back end's sparse operations, under the terms of backend.hpp, with the CPU's bits.

namespace starling::kernels::cuda {

/// The entries of a `sparse_vector`, whose header needs a newer C++ than nvcc is given.
struct selection {
  std::vector<uint32_t> indices;
  std::vector<float> values;
};

/// What is not finite just counts as largest. k is in 1..size.
selection top_k(const float* values, size_t size, size_t k, device where);
/// `places` and `top` are in host memory.
void top_k_of_chunks(const float* values, const std::vector<chunk>& chunks, uint16_t* places,
                     float* top, device where);
std::optional<selection> changes(const float* before, const float* after, size_t size,
                                 size_t count_max, device where);

void assign(float* target, const std::vector<uint32_t>& indices, const std::vector<float>& values,
            device where);
bool add(float* target, float factor, const std::vector<uint32_t>& indices,
         const std::vector<float>& values, device where);

} // namespace starling::kernels::cuda
