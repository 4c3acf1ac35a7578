#pragma once

#include <filesystem>
#include <map>
#include <string>

#include <starling/runtime/data/dataset.hpp>
#include <starling/runtime/models/layout.hpp>

namespace starling {

struct safetensors_entry {
  std::string name;
  std::string type; ///< As the format spells it, such as "F32".
  std::vector<int64_t> shape;
  size_t size_bytes = 0;
};

std::string safetensors_type(dtype type);

/// All that comes before the values, for entries that follow in this order.
std::string safetensors_header(const std::vector<safetensors_entry>& entries,
                               const std::map<std::string, std::string>& metadata);

/// Saves a model under its `state_dict` names and in its own types, and returns the file's SHA-256.
/// The file depends on nothing but the names, shapes and values, and the `scale` that its inputs
/// need.
std::string save_safetensors(const std::filesystem::path& path, const layout& tensors,
                             const weights& model, const std::optional<pixel_scale>& scale);

/// A model in host memory, from a file that may hold more. Throws `std::runtime_error`.
weights load_safetensors(const std::filesystem::path& path, const layout& tensors);

} // namespace starling
