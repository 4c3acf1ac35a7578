#pragma once

#include <array>
#include <cstdint>
#include <string_view>

namespace starling {

/// What becomes of a gradient or a model that has come from another member.
enum class outcome : uint8_t { accepted, stale, future, duplicate, non_finite, malformed };

inline constexpr std::array rejections{outcome::stale, outcome::future, outcome::duplicate,
                                       outcome::non_finite, outcome::malformed};

inline std::string_view name_of(outcome result) {
  constexpr std::array names{"accepted", "stale", "future", "duplicate", "non_finite", "malformed"};
  const auto index = static_cast<size_t>(result);
  return index < names.size() ? names[index] : "unknown";
}

} // namespace starling
