#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>

// Small pieces of text: reading them, and wording messages.

namespace starling::config {

std::string lower_case(std::string_view text);

/// Whether it is not empty, and has only ASCII letters, digits and that punctuation.
bool is_made_of(std::string_view text, std::string_view punctuation);

/// The number, if that is all there is.
std::optional<uint16_t> small_number(std::string_view digits);

/// Without the spaces at its ends.
std::string_view trimmed(std::string_view text);

/// Text from outside, made safe to print: cut to `length_max` bytes, with no control characters.
std::string printable(std::string_view text, size_t length_max = 400);

/// "a, b or c", with `last` as the final word. A long list ends in "and N more".
std::string listed(std::span<const std::string> items, std::string_view last = "or");

/// The candidate that `typed` is most likely a misspelling of, if any is close.
std::optional<std::string> nearest(std::string_view typed, std::span<const std::string> candidates);

} // namespace starling::config
