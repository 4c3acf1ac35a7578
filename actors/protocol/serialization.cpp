#include <bit>
#include <utility>

#include <caf/actor_system_config.hpp>
#include <caf/binary_deserializer.hpp>
#include <caf/binary_serializer.hpp>
#include <caf/sec.hpp>

#include <starling/actors/protocol/serialization.hpp>

namespace starling {
namespace {

static_assert(std::endian::native == std::endian::little, "tensors travel as their bytes");

/// Set in the byte for a tensor's type, in place of its size. Most tensors of most messages are
/// empty.
constexpr unsigned empty_flag = 0x80;

constexpr caf::execution_unit* no_context = nullptr;

template <size_t Index = 0>
std::optional<packet> blank_packet(size_t type) {
  if constexpr (Index == std::variant_size_v<packet>)
    return std::nullopt;
  else
    return type == Index ? packet(std::in_place_index<Index>) : blank_packet<Index + 1>(type);
}

} // namespace

caf::error inspect(caf::serializer& sink, tensor& values) {
  auto host = values.to({});
  auto type =
      static_cast<uint8_t>(static_cast<unsigned>(host.type()) | (host.empty() ? empty_flag : 0));
  uint64_t size = host.size();
  if (auto failure = size == 0 ? sink(type) : sink(type, size); failure || size == 0)
    return failure;
  return sink.apply_raw(host.size_bytes(), host.mutable_data<char>());
}

caf::error inspect(caf::deserializer& source, tensor& values) {
  uint8_t flagged = 0;
  uint64_t size = 0;
  if (auto failure = source(flagged))
    return failure;
  if (auto failure = (flagged & empty_flag) == 0 ? source(size) : caf::none)
    return failure;
  const auto type = static_cast<dtype>(flagged & ~empty_flag);
  const auto* bytes = dynamic_cast<caf::binary_deserializer*>(&source);
  if (type > dtype::uint8 || bytes == nullptr || size > bytes->remaining() / size_of(type))
    return caf::sec::end_of_stream;
  values = tensor::uninitialized(size, {}, type);
  return size == 0 ? caf::none : source.apply_raw(values.size_bytes(), values.mutable_data<char>());
}

caf::error inspect(caf::serializer& sink, exact_double& number) {
  auto bits = std::bit_cast<uint64_t>(number.value);
  return sink(bits);
}

caf::error inspect(caf::deserializer& source, exact_double& number) {
  uint64_t bits = 0;
  auto failure = source(bits);
  number.value = std::bit_cast<double>(bits);
  return failure;
}

std::string to_string(exact_double number) {
  return std::to_string(number.value);
}

void register_message_types(caf::actor_system_config& config) {
  config.add_message_type<model>("starling::model")
      .add_message_type<push>("starling::push")
      .add_message_type<verdict>("starling::verdict")
      .add_message_type<pull>("starling::pull")
      .add_message_type<heartbeat>("starling::heartbeat")
      .add_message_type<stop>("starling::stop")
      .add_message_type<leave>("starling::leave")
      .add_message_type<replica>("starling::replica")
      .add_message_type<share>("starling::share")
      .add_message_type<beacon>("starling::beacon")
      .add_message_type<transfer>("starling::transfer")
      .add_message_type<transfer_ack>("starling::transfer_ack")
      .add_message_type<invitation>("starling::invitation")
      .add_message_type<snapshot>("starling::snapshot")
      .add_message_type<peer_report>("starling::peer_report")
      .add_message_type<roll_call>("starling::roll_call")
      .add_message_type<state_request>("starling::inquiry")
      .add_message_type<state_reply>("starling::parcel")
      .add_message_type<user_metrics>("starling::remark");
}

void encode(packet message, std::vector<char>& bytes) {
  bytes.push_back(static_cast<char>(message.index()));
  caf::binary_serializer sink(no_context, bytes);
  std::visit([&](auto& typed) { (void)inspect(static_cast<caf::serializer&>(sink), typed); },
             message);
}

std::optional<packet> decode(std::span<const char> bytes) {
  auto message = bytes.empty() ? std::nullopt : blank_packet(static_cast<uint8_t>(bytes[0]));
  if (!message)
    return std::nullopt;
  caf::binary_deserializer source(no_context, bytes.data() + 1, bytes.size() - 1);
  const auto failure = std::visit(
      [&](auto& typed) { return inspect(static_cast<caf::deserializer&>(source), typed); },
      *message);
  return failure || source.remaining() > 0 ? std::nullopt : message;
}

size_t encoded_size(packet message) {
  size_t tensor_bytes = 0;
  for_each_tensor(message, [&](tensor& values) {
    if (!values.empty())
      tensor_bytes += sizeof(uint64_t) + std::exchange(values, {}).size_bytes();
  });
  std::vector<char> rest;
  rest.reserve(128);
  encode(std::move(message), rest);
  return rest.size() + tensor_bytes;
}

} // namespace starling
