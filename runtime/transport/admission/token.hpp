#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include <starling/config/address.hpp>

namespace starling::wire {

/// A node that others can dial.
struct contact {
  std::string node;
  config::address where;
};

/// What `starling invite` prints, and `starling join` reads.
struct token {
  static constexpr size_t secret_bytes = 16;
  static constexpr size_t fingerprint_bytes = 32;
  static constexpr size_t text_bytes_max = 65'536;

  std::string secret;
  std::string fingerprint; ///< Of the authority's certificate.
  int64_t expires = 0;     ///< In seconds since 1970.
  std::vector<contact> admitters;

  /// One word, which needs no quotes in a shell.
  std::string encode() const;

  /// Ignores spaces, line breaks, quotes and a byte order mark. Throws `config::error`, which never
  /// shows the text.
  static token decode(std::string_view text);
};

/// From the system's generator for keys.
std::string random_bytes(size_t count);

/// In hexadecimal.
std::string to_hex(std::string_view bytes);

} // namespace starling::wire
