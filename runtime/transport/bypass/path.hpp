#pragma once

#include <chrono>
#include <cstdint>

namespace starling::wire {

/// What the kernel knows of the way to a socket's other end.
struct path {
  bool is_local = false; ///< Both ends have the same address, or loopback ones.
  uint16_t own_port = 0;
  uint16_t other_port = 0;
  std::chrono::microseconds round_trip{}; ///< The shortest so far.
  uint64_t bytes_per_second = 0;          ///< Lately, away from this end.

  static path of(int socket);

  /// Whether one connection is likely to be the limit: by its window on a long link, or by the
  /// core that encrypts for it. On a slow link, stripes would only make messages wait longer.
  bool needs_stripes(bool has_tls, int cores) const {
    return (round_trip >= std::chrono::milliseconds(10) && bytes_per_second >= 6'000'000) ||
           (has_tls && cores >= 4 && bytes_per_second >= 250'000'000);
  }
};

} // namespace starling::wire
