#pragma once

#include <cstddef>
#include <type_traits>

// The fields of a plain struct, found by the compiler. So no list of a message's fields exists
// that could miss one.

namespace starling {

struct any_field {
  template <class Field>
  operator Field() const; // Only for counting, so it has no body.
};

template <class Struct, class... Fields>
constexpr size_t field_count() {
  if constexpr (requires { Struct{Fields{}..., any_field{}}; })
    return field_count<Struct, Fields..., any_field>();
  else
    return sizeof...(Fields);
}

#define STARLING_VISIT_FIELDS(size, ...) \
  if constexpr (count == (size)) {       \
    auto& [__VA_ARGS__] = whole;         \
    visit_all(__VA_ARGS__);              \
  }

/// Calls `visit` with each field of `whole`, in their order.
template <class Struct, class Visitor>
void for_each_field(Struct& whole, Visitor& visit) {
  constexpr size_t count = field_count<std::remove_const_t<Struct>>();
  static_assert(count >= 1 && count <= 17, "put some of the fields in a struct of their own");
  const auto visit_all = [&](auto&... fields) { (visit(fields), ...); };
  STARLING_VISIT_FIELDS(1, a)
  STARLING_VISIT_FIELDS(2, a, b)
  STARLING_VISIT_FIELDS(3, a, b, c)
  STARLING_VISIT_FIELDS(4, a, b, c, d)
  STARLING_VISIT_FIELDS(5, a, b, c, d, e)
  STARLING_VISIT_FIELDS(6, a, b, c, d, e, f)
  STARLING_VISIT_FIELDS(7, a, b, c, d, e, f, g)
  STARLING_VISIT_FIELDS(8, a, b, c, d, e, f, g, h)
  STARLING_VISIT_FIELDS(9, a, b, c, d, e, f, g, h, i)
  STARLING_VISIT_FIELDS(10, a, b, c, d, e, f, g, h, i, j)
  STARLING_VISIT_FIELDS(11, a, b, c, d, e, f, g, h, i, j, k)
  STARLING_VISIT_FIELDS(12, a, b, c, d, e, f, g, h, i, j, k, l)
  STARLING_VISIT_FIELDS(13, a, b, c, d, e, f, g, h, i, j, k, l, m)
  STARLING_VISIT_FIELDS(14, a, b, c, d, e, f, g, h, i, j, k, l, m, n)
  STARLING_VISIT_FIELDS(15, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o)
  STARLING_VISIT_FIELDS(16, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p)
  STARLING_VISIT_FIELDS(17, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, q)
}

#undef STARLING_VISIT_FIELDS

} // namespace starling
