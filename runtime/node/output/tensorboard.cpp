// An event file is a series of TFRecords, each of which holds a protocol buffer `Event`
// (tensorboard/compat/proto/event.proto). The few fields that scalars need are written by hand.

#include <bit>
#include <utility>

#include <nlohmann/json.hpp>

#include <starling/runtime/node/output/tensorboard.hpp>

namespace starling {
namespace {

template <class Number>
std::string raw_bytes(Number value) {
  const auto bytes = std::bit_cast<std::array<char, sizeof(Number)>>(value);
  return {bytes.begin(), bytes.end()};
}

std::string as_varint(uint64_t value) {
  std::string bytes;
  for (; value >= 0x80; value >>= 7U)
    bytes += static_cast<char>(value | 0x80U);
  return bytes + static_cast<char>(value);
}

enum class wire_type : uint8_t { varint = 0, fixed64 = 1, delimited = 2, fixed32 = 5 };

std::string proto_field(uint64_t number, wire_type type, const std::string& content) {
  return as_varint(number << 3U | static_cast<uint64_t>(type)) +
         (type == wire_type::delimited ? as_varint(content.size()) : "") + content;
}

/// CRC-32C, rotated and offset as TFRecord has it.
std::string masked_checksum(const std::string& bytes) {
  uint32_t sum = ~0U;
  for (const char byte : bytes) {
    sum ^= static_cast<uint8_t>(byte);
    for (int bit = 0; bit < 8; ++bit)
      sum = sum >> 1U ^ ((sum & 1U) != 0 ? 0x82F63B78U : 0U);
  }
  return raw_bytes(std::rotr(~sum, 15) + 0xA282EAD8U);
}

std::string tf_record(const std::string& content) {
  const auto length = raw_bytes(uint64_t{content.size()});
  return length + masked_checksum(length) + content + masked_checksum(content);
}

} // namespace

void tensorboard_log::append(std::string_view line, std::string_view suffix) {
  using enum wire_type;
  const auto fields = nlohmann::json::parse(line);
  std::string summary;
  for (const auto& [name, value] : fields.items())
    if (value.is_number() && name != "step" && name != "seconds")
      summary += proto_field(1, delimited,
                             proto_field(1, delimited, name + std::string(suffix)) +
                                 proto_field(2, fixed32, raw_bytes(value.get<float>())));
  // The run's own clock stands for the time of day, so that a simulation gives the same bytes.
  const auto time = proto_field(1, fixed64, raw_bytes(fields.at("seconds").get<double>()));
  const auto version = std::exchange(has_version_, true)
                           ? ""
                           : tf_record(time + proto_field(3, delimited, "brain.Event:2"));
  const auto step = proto_field(2, varint, as_varint(fields.at("step").get<uint64_t>()));
  out_.append(version + tf_record(time + step + proto_field(5, delimited, summary)));
}

} // namespace starling
