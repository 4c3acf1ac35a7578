#include <algorithm>
#include <array>
#include <bit>
#include <cmath>

#include <fmt/format.h>

#include <starling/config/text.hpp>
#include <starling/runtime/report/markup.hpp>

namespace starling::reporting {
namespace {

/// The length of the character that `text` starts with, or 0 if that is not UTF-8.
size_t character_bytes(std::string_view text) {
  const auto lead = static_cast<unsigned char>(text[0]);
  const auto size = static_cast<size_t>(std::countl_one(lead));
  if (size == 0)
    return 1;
  if (size == 1 || size > std::min<size_t>(4, text.size()))
    return 0;
  unsigned code = lead & (0x7FU >> size);
  for (const char next : text.substr(1, size - 1)) {
    if (std::countl_one(static_cast<unsigned char>(next)) != 1)
      return 0;
    code = (code << 6U) | (static_cast<unsigned char>(next) & 0x3FU);
  }
  constexpr std::array least{0x80U, 0x800U, 0x10000U};
  const bool is_surrogate = code >= 0xD800 && code < 0xE000;
  return code < least.at(size - 2) || code > 0x10FFFF || is_surrogate ? 0 : size;
}

} // namespace

std::string as_utf8(std::string_view text) {
  if (std::ranges::all_of(text, [](unsigned char byte) { return byte < 0x80; }))
    return std::string(text);
  std::string result;
  while (!text.empty()) {
    const size_t size = character_bytes(text);
    result += size == 0 ? "\uFFFD" : text.substr(0, size);
    text.remove_prefix(std::max<size_t>(size, 1));
  }
  return result;
}

std::string escaped(std::string_view text, size_t length_max) {
  constexpr std::string_view special = "&<>\"'";
  constexpr std::array entities{"&amp;", "&lt;", "&gt;", "&#34;", "&#39;"};
  std::string result;
  for (const char letter : as_utf8(config::printable(text, length_max))) {
    if (const size_t index = special.find(letter); index != special.npos)
      result += entities.at(index);
    else
      result += letter;
  }
  return result;
}

unit time_unit(double seconds) {
  if (seconds >= 3 * 3600)
    return {3600, "h"};
  return seconds >= 600 ? unit{60, "min"} : unit{1, "s"};
}

unit byte_unit(double bytes) {
  unit best{1, "B"};
  for (const auto* name : {"kB", "MB", "GB", "TB"})
    if (bytes >= 1000 * best.size)
      best = {1000 * best.size, name};
  return best;
}

std::string figure(double value, unit in) {
  value /= in.size;
  if (!std::isfinite(value))
    return "–";
  const bool is_whole = std::abs(value) >= 1000 && std::abs(value) < 1e12;
  return (is_whole ? fmt::format("{:.0f}", value) : fmt::format("{:.4g}", value)) +
         (in.name.empty() ? "" : " ") + std::string(in.name);
}

std::string small_print(std::string_view html) {
  return fmt::format("<p class='remark'>{}</p>\n", html);
}

} // namespace starling::reporting
