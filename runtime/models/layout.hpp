#pragma once

#include <functional>
#include <numeric>
#include <string>
#include <vector>

#include <starling/actors/weights.hpp>

namespace starling {

/// Which of the flat tensors of `weights` holds a tensor of the model.
enum class storage : uint8_t { parameters, real_buffers, integer_buffers };

struct named_tensor {
  std::string name; ///< As in the model's `state_dict`.
  std::vector<int64_t> shape;
  storage home = storage::parameters;

  size_t size() const {
    return std::accumulate(shape.begin(), shape.end(), size_t{1}, std::multiplies{});
  }
};

/// A model's tensors, in the order in which they lie in the flat ones.
using layout = std::vector<named_tensor>;

inline size_t& size_in(flat_sizes& sizes, storage home) {
  if (home == storage::parameters)
    return sizes.parameters;
  return home == storage::real_buffers ? sizes.real_buffers : sizes.integer_buffers;
}

inline const tensor& flat_tensor(const weights& model, storage home) {
  if (home == storage::parameters)
    return model.parameters;
  return home == storage::real_buffers ? model.buffers.reals : model.buffers.integers;
}

inline flat_sizes sizes_of(const layout& tensors) {
  flat_sizes sizes;
  for (const auto& item : tensors)
    size_in(sizes, item.home) += item.size();
  return sizes;
}

} // namespace starling
