#pragma once

#include <algorithm>
#include <cstring>
#include <span>

namespace starling::wire {

/// The bytes of one connection, plain or under TLS.
class byte_stream {
public:
  virtual ~byte_stream() = default;

  /// Fills the front of `room` without waiting, and returns how far. 0 means nothing for now.
  virtual size_t read(std::span<char> room) = 0;

  /// Takes all of both parts. `body` is separate so that a tensor's values are sent without a copy.
  virtual void write(std::span<const char> head, std::span<const char> body) = 0;
};

/// Splits up to `count` items off the front of `from`.
template <class T>
std::span<T> take(std::span<T>& from, size_t count) {
  const auto front = from.first(std::min(count, from.size()));
  from = from.subspan(front.size());
  return front;
}

/// Moves as much as fits from the front of `from` into `room`, and returns how much.
inline size_t copy_front(std::span<const char>& from, std::span<char> room) {
  const auto front = take(from, room.size());
  if (!front.empty() && front.data() != room.data()) // GCC 12's ranges::copy goes byte by byte.
    std::memcpy(room.data(), front.data(), front.size());
  return front.size();
}

} // namespace starling::wire
