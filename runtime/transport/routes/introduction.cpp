#include <array>

#include <starling/runtime/transport/frames/frames.hpp>
#include <starling/runtime/transport/routes/introduction.hpp>

// A flag, and then each text after its length in two bytes.

namespace starling::wire {

std::vector<char> introduction::encode() const {
  std::vector<char> bytes{static_cast<char>(wants_splice)};
  for (const auto* text : {&from, &to, &address, &ticket}) {
    append_record(bytes, static_cast<uint16_t>(text->size()));
    bytes.insert(bytes.end(), text->begin(), text->end());
  }
  return bytes;
}

introduction introduction::decode(std::span<const char> bytes) {
  constexpr auto malformed = "it sent a malformed introduction";
  constexpr size_t text_bytes_max = 512;
  introduction result{.wants_splice = take_record<char>(bytes, malformed) != 0};
  for (auto* text : {&result.from, &result.to, &result.address, &result.ticket}) {
    const size_t size = take_record<uint16_t>(bytes, malformed);
    if (size > std::min(bytes.size(), text_bytes_max))
      throw protocol_error(malformed);
    text->assign(take(bytes, size).data(), size);
  }
  return result;
}

} // namespace starling::wire
