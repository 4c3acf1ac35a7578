#pragma once

#include <bit>
#include <cmath>
#include <type_traits>

#include <starling/test/gpu_mock/kernel.hpp>

// The PTX instructions that are not an operator of C++, for the code that translate_ptx.py writes.
// Every register is 64 bits, which each instruction reads as its own type. GCC would not inline the
// commonest of these by itself, and the tests would take several times as long.

namespace starling::test::gpu_mock {

template <class T>
using same_size_integer = std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>;

template <class T>
[[gnu::always_inline]] inline T from_bits(uint64_t bits) {
  if constexpr (std::is_floating_point_v<T>)
    return std::bit_cast<T>(static_cast<same_size_integer<T>>(bits));
  else
    return static_cast<T>(bits);
}

template <class T>
[[gnu::always_inline]] inline uint64_t to_bits(T value) {
  if constexpr (std::is_floating_point_v<T>)
    return std::bit_cast<same_size_integer<T>>(value);
  else
    return static_cast<uint64_t>(value);
}

// Memory. Each gives the place of `Count` values, and faults if they are misaligned or not there.

std::byte* global_bytes(const thread& self, uint64_t address, size_t bytes);
[[noreturn]] void refuse_offset(const char* space);

template <class T, size_t Count>
[[gnu::always_inline]] inline T* within(std::span<std::byte> space, uint32_t offset,
                                        const char* name) {
  if (offset + Count * sizeof(T) > space.size() || offset % (Count * sizeof(T)) != 0)
    refuse_offset(name);
  return reinterpret_cast<T*>(space.data() + offset);
}

template <class T, size_t Count>
[[gnu::always_inline]] inline T* in_global(const thread& self, uint64_t address) {
  return reinterpret_cast<T*>(global_bytes(self, address, Count * sizeof(T)));
}

template <class T, size_t Count>
[[gnu::always_inline]] inline T* in_shared(const thread& self, uint32_t offset) {
  return within<T, Count>(self.home->shared, offset, "shared memory");
}

template <class T, size_t Count>
[[gnu::always_inline]] inline T* in_local(const thread& self, uint32_t offset) {
  return within<T, Count>(self.local, offset, "local memory");
}

template <class T, size_t Count>
[[gnu::always_inline]] inline T* in_param(const thread& self, uint32_t offset) {
  return within<T, Count>(self.home->parameters, offset, "the parameters");
}

// Arithmetic.

/// Of floats, a NaN loses to any number, and −0 is below +0.
template <class T>
T minimum(T a, T b) {
  if constexpr (std::is_floating_point_v<T>)
    if (std::isnan(b) || (a == b && std::signbit(a)))
      return a;
  return a < b ? a : b;
}

template <class T>
T maximum(T a, T b) {
  if constexpr (std::is_floating_point_v<T>)
    if (std::isnan(b) || (a == b && std::signbit(b)))
      return a;
  return a > b ? a : b;
}

template <class T>
[[gnu::always_inline]] inline T shift_left(T value, uint32_t places) {
  return places < 8 * sizeof(T) ? value << places : 0;
}

template <class T>
[[gnu::always_inline]] inline T shift_right(T value, uint32_t places) {
  constexpr uint32_t width = 8 * sizeof(T);
  if (places < width)
    return value >> places;
  return std::is_signed_v<T> ? value >> (width - 1) : 0;
}

template <class T>
T insert_field(T field, T base, uint32_t first, uint32_t length) {
  const T mask = shift_left<T>(shift_left<T>(1, length) - 1, first);
  return (base & ~mask) | (shift_left(field, first) & mask);
}

uint32_t reversed(uint32_t bits);
/// Saturates, and rounds a tie to even.
int64_t nearest_integer(double value);

// Shuffles and votes, once all lanes of the mask have made their offers.

enum class shuffle : uint8_t { up, down, bfly, idx };

struct shuffle_result {
  uint32_t value;
  bool is_in_range;
};

shuffle_result shuffled(const thread& self, shuffle mode, uint32_t distance, uint32_t clamp);
uint32_t vote_ballot(const thread& self);
bool vote_any(const thread& self);
bool vote_all(const thread& self);

} // namespace starling::test::gpu_mock
