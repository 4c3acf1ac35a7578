#include <algorithm>
#include <array>
#include <cstring>

#include <c10/util/BFloat16.h>
#include <c10/util/Half.h>

#include <starling/runtime/models/element_type.hpp>

namespace starling {
namespace {

template <class From, class To>
void convert(const char* from, size_t count, char* to) {
  for (size_t index = 0; index < count; ++index) {
    From value{};
    std::memcpy(&value, from + index * sizeof(From), sizeof(From));
    To result{};
    if constexpr (std::is_same_v<To, bool>)
      result = value > 0;
    else
      result =
          static_cast<To>(value); // NOLINT(bugprone-signed-char-misuse,cert-str34-c): a number.
    std::memcpy(to + index * sizeof(To), &result, sizeof(To));
  }
}

template <class Own, class Wide>
constexpr element_type type(std::string_view name, std::string_view code) {
  using readable = std::conditional_t<std::is_same_v<Own, bool>, uint8_t, Own>;
  return {name,
          code,
          sizeof(Own),
          std::is_same_v<Wide, float>,
          convert<readable, Wide>,
          convert<Wide, Own>};
}

constexpr std::array element_types{
    type<float, float>("float32", "F32"),     type<c10::BFloat16, float>("bfloat16", "BF16"),
    type<c10::Half, float>("float16", "F16"), type<int64_t, int64_t>("int64", "I64"),
    type<int32_t, int64_t>("int32", "I32"),   type<int16_t, int64_t>("int16", "I16"),
    type<int8_t, int64_t>("int8", "I8"),      type<uint8_t, int64_t>("uint8", "U8"),
    type<bool, int64_t>("bool", "BOOL")};

const element_type* find(std::string_view text, std::string_view element_type::* field) {
  const auto* found = std::ranges::find(element_types, text, field);
  return found == element_types.end() ? nullptr : found;
}

} // namespace

const element_type* element_type::named(std::string_view name) {
  return find(name, &element_type::name);
}

const element_type* element_type::coded(std::string_view code) {
  return find(code, &element_type::code);
}

} // namespace starling
