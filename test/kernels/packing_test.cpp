#include <algorithm>
#include <cfloat>
#include <cstring>
#include <optional>
#include <utility>

#include <starling/kernels/packing.hpp>
#include <starling/test/kernels/support.hpp>

namespace starling::test::packing_tests {
namespace {

using namespace kernels;

using bytes = std::vector<uint8_t>;

template <class T>
void append(bytes& out, T value) {
  for (const uint8_t byte : std::bit_cast<std::array<uint8_t, sizeof(T)>>(value))
    out.push_back(byte);
}

// Both helpers put the bytes at an odd address, as they may be in a message.

std::optional<bytes> packed(const floats& values, const packing& form, device where) {
  bytes room(form.bytes_for(values.size()) + 1, 0xFF);
  if (!pack(on(where, values), form, std::span(room).subspan(1)))
    return std::nullopt;
  return bytes(room.begin() + 1, room.end());
}

std::optional<floats> unpacked(bytes given, const packing& form, size_t size, device where) {
  given.insert(given.begin(), 0);
  auto values = tensor::uninitialized(size, where);
  if (!unpack(std::span(given).subspan(1), form, values))
    return std::nullopt;
  return fetched(values);
}

/// Values as a definition packs them, and as they come back.
struct round_trip {
  bytes wire;
  floats values;
};

void check_against(const round_trip& expected, const floats& values, const packing& form,
                   device where) {
  CAPTURE(values.size(), form.type, form.block_size, form.parts);
  for_each_variant(where, [&] {
    REQUIRE((packed(values, form, where) == expected.wire));
    const auto back = unpacked(expected.wire, form, values.size(), where);
    REQUIRE((bit_patterns(back.value()) == bit_patterns(expected.values)));
  });
}

struct half_type {
  number_type type;
  unsigned fraction_bits;
  int bias;

  unsigned infinite_code() const { return (0x7FFFU >> fraction_bits) << fraction_bits; }

  /// For `infinite_code`, the next power of two.
  double value_of(unsigned code) const {
    const auto exponent = static_cast<int>(code >> fraction_bits);
    const unsigned one = 1U << fraction_bits;
    return std::ldexp(code % one + (exponent > 0 ? one : 0),
                      std::max(exponent, 1) - bias - static_cast<int>(fraction_bits));
  }

  float midpoint_after(unsigned code) const {
    return static_cast<float>((value_of(code) + value_of(code + 1)) / 2);
  }
};

constexpr std::array<half_type, 2> half_types{
    {{number_type::bf16, 7, 127}, {number_type::fp16, 10, 15}}};

/// Every finite code, with the floats at both ends of the range that rounds to it.
void check_rounding(const half_type& half, device where) {
  floats values;
  round_trip expected;
  const auto expect = [&](float value, unsigned code) {
    const auto rounded = static_cast<float>(half.value_of(code));
    values.insert(values.end(), {value, -value});
    expected.values.insert(expected.values.end(), {rounded, -rounded});
    append(expected.wire, static_cast<uint16_t>(code));
    append(expected.wire, static_cast<uint16_t>(code | 0x8000U));
  };
  expect(FLT_TRUE_MIN, 0);
  for (unsigned code = 0; code < half.infinite_code(); ++code) {
    const float midpoint = half.midpoint_after(code);
    expect(static_cast<float>(half.value_of(code)), code);
    expect(std::nextafter(midpoint, 0.0F), code);
    if (code + 1 < half.infinite_code()) {
      expect(midpoint, code + code % 2);
      expect(std::nextafter(midpoint, infinity), code + 1);
    }
  }
  check_against(expected, values, {.type = half.type}, where);
}

void check_half_types(device where) {
  for (const auto& half : half_types) {
    check_rounding(half, where);
    const packing form{.type = half.type};
    for_each_variant(where, [&] {
      REQUIRE(!packed({half.midpoint_after(half.infinite_code() - 1)}, form, where));
      for (unsigned code = half.infinite_code(); code < 0x8000; ++code) {
        for (const unsigned sign : {0U, 0x8000U}) {
          bytes wire(2 * (code % 64));
          append(wire, static_cast<uint16_t>(code | sign));
          wire.resize(128);
          REQUIRE(!unpacked(wire, form, 64, where));
        }
      }
    });
  }
}

round_trip plain_integers(const floats& values, size_t block_size, long most) {
  round_trip result;
  bytes codes;
  for (std::span<const float> rest = values; !rest.empty();) {
    const auto block = rest.first(std::min(block_size, rest.size()));
    rest = rest.subspan(block.size());
    const float scale = std::abs(std::ranges::max(block, {}, [](float x) { return std::abs(x); })) /
                        static_cast<float>(most);
    append(result.wire, scale);
    for (const float value : block) {
      const auto code = scale == 0 ? 0 : std::clamp(std::lrint(value / scale), -most, most);
      const auto bits = static_cast<uint8_t>(code);
      if (most == 7 && result.values.size() % 2 == 1)
        codes.back() |= static_cast<uint8_t>(unsigned{bits} << 4U);
      else
        codes.push_back(most == 7 ? bits & 15U : bits);
      result.values.push_back(scale * static_cast<float>(code));
    }
  }
  result.wire.insert(result.wire.end(), codes.begin(), codes.end());
  return result;
}

void check_integers(number_type type, device where) {
  const int most = type == number_type::int8 ? 127 : 7;
  const auto check = [&](const floats& values, size_t block_size) {
    block_size += type == number_type::int4 ? block_size % 2 : 0;
    check_against(plain_integers(values, block_size, most), values,
                  {.type = type, .block_size = block_size}, where);
  };
  for (const size_t size : odd_sizes)
    check(random_values(size, 0), 256);
  for (const size_t block_size : {size_t{1}, size_t{7}, size_t{100'000}, SIZE_MAX - 1})
    check(random_values(150'001, 1), block_size);
  // Scales that are zero, that round down by far, that have no reciprocal, and that are huge.
  for (const float largest : {0.0F, 60 * FLT_TRUE_MIN, 180 * FLT_TRUE_MIN, FLT_MIN, 3.4e38F}) {
    auto values = random_values(301, 2);
    for (float& value : values)
      value *= largest;
    check(values, 256);
  }
  floats ties;
  for (int halves = -2 * most; halves <= 2 * most; ++halves)
    ties.push_back(24.5F * static_cast<float>(halves));
  check(ties, ties.size());
  // Its scale rounds up, so it would come back infinite.
  CHECK(!packed({FLT_MAX}, {.type = number_type::int8}, where));
}

round_trip plain_signs(const floats& values, const std::vector<size_t>& parts) {
  round_trip result;
  bytes bits((values.size() + 7) / 8);
  for (size_t first = 0; const size_t part : parts) {
    double sum = 0;
    for (size_t i = first; i < first + part; ++i)
      sum += std::abs(values[i]);
    const auto scale = static_cast<float>(part == 0 ? 0 : sum / static_cast<double>(part));
    append(result.wire, scale);
    for (size_t i = first; i < first + part; ++i) {
      bits[i / 8] |= values[i] < 0 ? 1U << (i % 8) : 0;
      result.values.push_back(values[i] < 0 ? -scale : scale);
    }
    first += part;
  }
  result.wire.insert(result.wire.end(), bits.begin(), bits.end());
  return result;
}

void check_signs(device where) {
  // Multiples of 1/256, with zeros of both signs, have exact sums in any order.
  const auto coarse_values = [](size_t size) {
    auto values = random_values(size, 0);
    for (float& value : values)
      value = std::round(256 * value) / 256;
    return values;
  };
  const packing whole{.type = number_type::sign};
  for (const size_t size : odd_sizes)
    check_against(plain_signs(coarse_values(size), {size}), coarse_values(size), whole, where);
  const std::vector<size_t> parts{0, 3, 0, 130, 65'403, 0, 1, 1'034'466, 0};
  const auto values = coarse_values(odd_sizes.back());
  check_against(plain_signs(values, parts), values, {.type = number_type::sign, .parts = parts},
                where);
  for (const float extreme : {-FLT_MAX, -FLT_TRUE_MIN})
    check_against(plain_signs(floats(99, extreme), {99}), floats(99, extreme), whole, where);
}

void check_every_type(device where) {
  for (const auto type : {number_type::float32, number_type::bf16, number_type::fp16,
                          number_type::int8, number_type::int4, number_type::sign}) {
    const packing form{.type = type};
    check_against({.wire = bytes(type == number_type::sign ? 4 : 0)}, {}, form, where);
    for (const size_t size : {size_t{1}, size_t{67}, odd_sizes.back()}) {
      auto values = random_values(size, 0);
      const auto wire = packed(values, form, where).value();
      check_against({.wire = wire, .values = unpacked(wire, form, size, {}).value()}, values, form,
                    where);
      for (const auto& [place, bad] : {std::pair(size / 2, not_a_number), {size - 1, -infinity}}) {
        const float good = std::exchange(values[place], bad);
        for_each_variant(where, [&] { REQUIRE(!packed(values, form, where)); });
        values[place] = good;
      }
    }
  }
}

void check_unsound_bytes(device where) {
  const auto is_sound = [&](number_type type, float first, const bytes& rest) {
    bytes wire;
    append(wire, first);
    wire.insert(wire.end(), rest.begin(), rest.end());
    return unpacked(wire, {.type = type}, 1, where).has_value();
  };
  for (const float bad : {-FLT_TRUE_MIN, infinity, not_a_number}) {
    CHECK(!is_sound(number_type::int8, bad, {0}));
    CHECK(!is_sound(number_type::sign, bad, {0}));
    CHECK(is_sound(number_type::float32, bad, {}) == std::isfinite(bad));
  }
  CHECK(is_sound(number_type::int4, 1, {9}));
  CHECK(!is_sound(number_type::int4, 1, {8}));
  CHECK(!is_sound(number_type::int4, 1, {16}));
  for (size_t place = 0; place < 40; ++place) {
    auto wire = packed(random_values(40, 0), {.type = number_type::int4}, {}).value();
    wire[4 + place / 2] = place % 2 == 0 ? 0x98 : 0x89;
    CHECK(!unpacked(wire, {.type = number_type::int4}, 40, where));
  }
  CHECK(!is_sound(number_type::int4, -1, {0}));
  CHECK(is_sound(number_type::int8, FLT_MAX, {1}));
  CHECK(!is_sound(number_type::int8, FLT_MAX, {2}));
}

void check_feedback(device where) {
  for (const auto type :
       {number_type::bf16, number_type::fp16, number_type::int8, number_type::int4}) {
    for (const size_t size : odd_sizes) {
      const packing form{.type = type, .block_size = 100};
      const auto values = random_values(size, 1);
      const auto residual = size % 2 == 1 ? random_values(size, 2) : floats();
      auto left = values;
      for (size_t i = 0; i < residual.size(); ++i)
        left[i] += 0.3F * residual[i];
      const auto wire = packed(left, form, {}).value();
      std::ranges::transform(left, unpacked(wire, form, size, {}).value(), left.begin(),
                             std::minus{});
      for_each_variant(where, [&] {
        bytes out(wire.size());
        feedback error{on(where, residual), 0.3F};
        REQUIRE(pack(on(where, values), form, out, error));
        REQUIRE((out == wire));
        REQUIRE((fetched(error.left) == left));
      });
    }
  }
}

} // namespace

TEST_CASE("float32 is packed as it is") {
  const floats values{-0.0F, FLT_TRUE_MIN, 1.1F, -FLT_MAX};
  round_trip expected{.values = values};
  for (const float value : values)
    append(expected.wire, value);
  check_against(expected, values, {}, {});
}

TEST_CASE("bf16 and fp16 round to nearest even, and every finite code comes back") {
  check_half_types({});
}

TEST_CASE("int8 and int4 match their definitions at any scale") {
  check_integers(GENERATE(number_type::int8, number_type::int4), {});
}

TEST_CASE("int8 is off by at most half a step") {
  const auto values = random_values(10'000, 0);
  const packing form{.type = number_type::int8, .block_size = 100};
  const auto wire = packed(values, form, {}).value();
  const auto back = unpacked(wire, form, values.size(), {}).value();
  for (size_t i = 0; i < values.size(); ++i) {
    float scale = 0;
    std::memcpy(&scale, &wire[i / form.block_size * sizeof(scale)], sizeof(scale));
    REQUIRE(is_near(back[i], values[i], scale / 2, 2 * FLT_EPSILON));
  }
}

TEST_CASE("signs run on across parts, which each have a scale") {
  check_signs({});
}

TEST_CASE("packing gives the same bits everywhere, and refuses what is not finite") {
  check_every_type({});
}

TEST_CASE("unpacking reports bad scales and values") {
  check_unsound_bytes({});
}

TEST_CASE("packing with feedback sends the sum, and keeps just what is lost of it") {
  check_feedback({});
}

TEST_CASE("packing on CUDA matches the definitions", "[cuda]") {
  if (!has_gpu())
    return;
  const device gpu{.gpu = 0};
  check_half_types(gpu);
  check_integers(number_type::int8, gpu);
  check_integers(number_type::int4, gpu);
  check_signs(gpu);
  check_every_type(gpu);
  check_unsound_bytes(gpu);
  check_feedback(gpu);
}

} // namespace starling::test::packing_tests
