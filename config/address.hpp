#pragma once

#include <optional>
#include <string>

#include <starling/config/document.hpp>

namespace starling::config {

struct address {
  std::string host; ///< A name, or an IPv4 or IPv6 address, without brackets.
  uint16_t port = 0;
  /// If it needs a variable that the environment lacks. `host` is then all that the file says.
  std::string unset_variable;
};

std::string to_string(const address& where);

/// Nothing unless it is a plain "host:port".
std::optional<address> parse_address(const std::string& text);

/// A key with "host:port". In it, ${NAME} and ${NAME:-default} are taken from the environment, and
/// {index} is a node's number in its group.
class address_key {
public:
  address_key(const section& keys, std::string key);

  bool has_index() const { return text_.value_or("").find("{index}") != std::string::npos; }
  /// Nothing if the key is not given, or has been refused.
  std::optional<address> at(std::optional<int> index = {}) const;

private:
  section keys_;
  std::string key_;
  std::optional<std::string> text_;
};

/// For a command that needs the address that the file has at `path`. Throws `error`.
address settled(const address& where, const document& file, const std::string& path);

} // namespace starling::config
