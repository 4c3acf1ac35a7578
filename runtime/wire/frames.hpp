#pragma once

#include <cstdint>
#include <span>
#include <stdexcept>
#include <vector>

// What a connection carries: frames of a 4-byte little-endian length, a kind, and that many bytes.

namespace starling::wire {

enum class frame_kind : uint8_t {
  hello = 1,
  refusal, ///< The reason, as text.
  taken,   ///< The same, where the reason is that a live process has the name.
  ping,    ///< Empty. It shows that an idle connection is alive.
  message, ///< A 4-byte count and the shapes of its tensors, then a message without their values.
  chunk,   ///< The next values of the last message that had any.
};

constexpr size_t frame_header_bytes = 5;
constexpr size_t frame_bytes_max = size_t{4} << 20U;
constexpr size_t chunk_bytes = size_t{256} << 10U;

/// The other end broke the format. It costs the connection, and nothing else.
class protocol_error : public std::runtime_error {
public:
  using std::runtime_error::runtime_error;
};

inline void append_frame(std::vector<char>& out, frame_kind kind, std::span<const char> payload) {
  for (unsigned shift = 0; shift < 32; shift += 8)
    out.push_back(static_cast<char>(payload.size() >> shift));
  out.push_back(static_cast<char>(kind));
  out.insert(out.end(), payload.begin(), payload.end());
}

/// How a message frame announces one tensor. Its bytes are the format.
struct [[gnu::packed]] tensor_notice {
  uint8_t type;
  uint64_t size;
};

} // namespace starling::wire
