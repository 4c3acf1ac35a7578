#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

// TOML text to flat entries and back. TOML++ is used nowhere else.

namespace starling::config {

constexpr size_t file_bytes_max = size_t{1} << 20U;

struct table_mark {};
struct table_list_mark {};
/// A date, a time, or a table inside a list of values. No key takes one.
struct unusable {
  std::string text;
};

struct value : std::variant<bool, int64_t, double, std::string, std::vector<value>, table_mark,
                            table_list_mark, unusable> {
  using variant::variant;

  template <class T>
  const T* as() const {
    return std::get_if<T>(static_cast<const variant*>(this));
  }
};

struct entry {
  value content;
  std::string source; ///< The file's name, or the command-line option.
  uint32_t line = 0;  ///< 0 on the command line.
};

/// Entries by their lower-case path, such as "run.seed" or "node.0.name". Tables have one too.
using entry_map = std::map<std::string, entry, std::less<>>;

/// Throws `error` for bad syntax, a text past the limits, or keys that differ only in letter case.
entry_map parse_toml(std::string_view text, const std::string& source);

/// The entries that `path = text` would make in a file. Text that is not TOML counts as a string.
entry_map parse_assignment(const std::string& path, std::string_view text,
                           const std::string& source);

/// The value as it is written in a file.
std::string to_toml(const value& content);

/// "FILE:LINE", or the option.
std::string place_of(const entry& given);

} // namespace starling::config
