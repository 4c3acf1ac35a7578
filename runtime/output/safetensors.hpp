#pragma once

#include <filesystem>
#include <string>

#include <starling/runtime/models/layout.hpp>

namespace starling {

/// Saves a model under its `state_dict` names, and returns the file's SHA-256. The file depends on
/// nothing but the names, shapes and values.
std::string save_safetensors(const std::filesystem::path& path, const layout& tensors,
                             const weights& model);

} // namespace starling
