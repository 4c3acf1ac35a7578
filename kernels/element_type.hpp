#pragma once

#include <cstddef>
#include <string_view>

namespace starling {

/// How a model or a file holds the values that Starling computes with as float32 or int64.
struct element_type {
  using conversion = void (*)(const char* from, size_t count, char* to);

  std::string_view name; ///< PyTorch's, such as "bfloat16".
  std::string_view code; ///< That of safetensors, such as "BF16".
  size_t bytes = 0;
  bool is_real = false;
  conversion load = nullptr;  ///< To Starling's.
  conversion store = nullptr; ///< From it. A flag is true if its number is above 0.

  /// Null if there is none such.
  static const element_type* named(std::string_view name);
  static const element_type* coded(std::string_view code);
};

} // namespace starling
