#pragma once

#include <span>
#include <string>
#include <vector>

namespace starling::wire {

/// How a node reaches one that it cannot dial. A relay passes it on.
struct introduction {
  std::string from;
  std::string to;
  std::string address;       ///< Where `to` may dial `from`, if anywhere.
  bool wants_splice = false; ///< If so, both are to dial the relay…
  std::string ticket;        ///< …and show this, which the relay has added.

  std::vector<char> encode() const;

  /// Throws `protocol_error`.
  static introduction decode(std::span<const char> bytes);
};

} // namespace starling::wire
