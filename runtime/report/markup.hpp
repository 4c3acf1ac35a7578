#pragma once

#include <string>
#include <string_view>

// Text and numbers, as the page shows them. A number that is unknown is NaN, and shows as a dash.

namespace starling::reporting {

/// Replaces each byte that is not part of a valid character with U+FFFD.
std::string as_utf8(std::string_view text);

/// Text from outside, cut to `length_max` bytes and safe in an element or a quoted attribute.
std::string escaped(std::string_view text, size_t length_max = 120);

struct unit {
  double size = 1;
  std::string_view name;
};

unit time_unit(double seconds);
unit byte_unit(double bytes);

/// Four significant digits, or all the digits of a whole number.
std::string figure(double value, unit in = {});

/// A remark in small print, from text that is already escaped.
std::string small_print(std::string_view html);

} // namespace starling::reporting
