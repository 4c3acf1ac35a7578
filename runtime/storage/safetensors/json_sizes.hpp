#pragma once

#include <cstdint>
#include <vector>

#include <nlohmann/json.hpp>

namespace starling {

/// Throws `json::type_error` for a negative or real number, which `get` would cast unchecked.
inline uint64_t size_in(const nlohmann::json& number) {
  return number.get_ref<const uint64_t&>();
}

/// Throws as `size_in` does. A length beyond `int64_t` comes out negative.
inline std::vector<int64_t> shape_in(const nlohmann::json& lengths) {
  std::vector<int64_t> shape;
  for (const auto& length : lengths.get_ref<const nlohmann::json::array_t&>())
    shape.push_back(static_cast<int64_t>(size_in(length)));
  return shape;
}

} // namespace starling
