#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>

#include <starling/kernels/element_type.hpp>
#include <starling/kernels/number_formats.hpp>

namespace starling {
namespace {

/// A 16-bit float that, unlike a codec's, also holds infinities and NaN.
template <class Format, uint16_t Infinity>
struct short_float {
  uint16_t bits = 0;

  short_float() = default;
  explicit short_float(float value) : bits(Format::encode(value)) {
    if (std::isnan(value))
      bits = 0x7FFF;
    else if (kernels::magnitude_of(value) >= Format::overflow)
      bits = Infinity | (value < 0 ? 0x8000U : 0);
  }
  explicit operator float() const { return Format::decode(bits); }
};

using bfloat16 = short_float<kernels::bf16_format, 0x7F80>;
using float16 = short_float<kernels::fp16_format, 0x7C00>;

template <class From, class To>
void convert(const char* from, size_t count, char* to) {
  for (size_t index = 0; index < count; ++index) {
    From value{};
    std::memcpy(static_cast<void*>(&value), from + index * sizeof(From), sizeof(From));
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
    type<float, float>("float32", "F32"),   type<bfloat16, float>("bfloat16", "BF16"),
    type<float16, float>("float16", "F16"), type<int64_t, int64_t>("int64", "I64"),
    type<int32_t, int64_t>("int32", "I32"), type<int16_t, int64_t>("int16", "I16"),
    type<int8_t, int64_t>("int8", "I8"),    type<uint8_t, int64_t>("uint8", "U8"),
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
