#pragma once

#include <functional>
#include <numeric>
#include <optional>
#include <string>
#include <vector>

#include <starling/kernels/element_type.hpp>
#include <starling/kernels/weights.hpp>

namespace starling {

/// Which of the flat tensors of `weights` holds a tensor of the model.
enum class storage : uint8_t { parameters, real_buffers, integer_buffers };

/// A name without the part that `torch.compile` adds for each module that it wraps.
inline std::string uncompiled(std::string name) {
  constexpr std::string_view wrapper = "._orig_mod.";
  name.insert(0, ".");
  for (size_t at = name.find(wrapper); at != name.npos; at = name.find(wrapper))
    name.erase(at, wrapper.size() - 1);
  return name.substr(1);
}

/// The names under which a file may have a tensor.
inline std::vector<std::string> with_uncompiled(std::vector<std::string> names) {
  for (size_t index = names.size(); index-- > 0;)
    if (auto plain = uncompiled(names[index]); plain != names[index])
      names.push_back(std::move(plain));
  return names;
}

struct named_tensor {
  std::string name; ///< As in the model's `state_dict`.
  std::vector<int64_t> shape;
  storage home = storage::parameters;
  /// The model's own. Its flat tensor is float32 or int64 all the same.
  const element_type* type =
      element_type::named(home == storage::integer_buffers ? "int64" : "float32");
  std::vector<std::string> aliases; ///< The names that are tied to it.
  size_t group = 0;                 ///< Of an application's optimizer.

  std::vector<std::string> names() const {
    auto all = aliases;
    all.insert(all.begin(), name);
    return all;
  }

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

/// The part of a flat tensor that holds one tensor of the model.
struct slice {
  size_t size = 0;
  size_t group = 0; ///< Of an application's optimizer.
  size_t first_byte = 0;
  size_t row_size = 1; ///< The product of all its dimensions but the first.
};

/// The slice of each tensor or, with a `home`, of each that lies there.
inline std::vector<slice> slices_of(const layout& tensors, std::optional<storage> home = {}) {
  std::vector<slice> slices;
  flat_sizes filled;
  for (const auto& item : tensors) {
    auto& offset = size_in(filled, item.home);
    const size_t value_bytes = item.type->is_real ? sizeof(float) : sizeof(int64_t);
    if (home.value_or(item.home) == item.home)
      slices.push_back({item.size(), item.group, offset * value_bytes,
                        item.size() > 1 ? item.size() / item.shape.front() : 1});
    offset += item.size();
  }
  return slices;
}

inline weights zeros_like(const flat_sizes& sizes) {
  return {
      tensor::zeros(sizes.parameters),
      {tensor::zeros(sizes.real_buffers), tensor::of(std::vector<int64_t>(sizes.integer_buffers))}};
}

inline flat_sizes sizes_of(const layout& tensors) {
  flat_sizes sizes;
  for (const auto& item : tensors)
    size_in(sizes, item.home) += item.size();
  return sizes;
}

} // namespace starling
