#include <cstring>

#include <caf/binary_deserializer.hpp>
#include <caf/binary_serializer.hpp>

#include <starling/kernels/random.hpp>
#include <starling/test/support/catch.hpp>
#include <starling/test/support/fixture.hpp>
#include <starling/test/support/messages.hpp>

namespace starling::test::serialization_tests {
namespace {

using limits = std::numeric_limits<double>;

auto fields_of(const model& m) {
  return std::tuple(m.seq, m.version, m.continues, m.turn, m.kept_seq, m.checkpoint, m.serial,
                    m.base, m.mask_step, m.wants_score);
}
auto fields_of(const push& m) {
  return std::tuple(m.server_incarnation, m.seq, m.version, m.examples,
                    std::bit_cast<uint64_t>(m.loss.value), m.held);
}
auto fields_of(const verdict& m) {
  return std::tuple(m.seq, m.result, m.model_seq, m.kept_seq);
}
auto fields_of(const pull& m) {
  return std::tuple(m.seq, m.lacks_model, m.held);
}
auto fields_of(const heartbeat& m) {
  return std::tuple(m.version, m.is_served, m.checkpoint, m.can_score);
}
auto fields_of(const replica& m) {
  return std::tuple(m.seq, m.state.tensors().begin()->first);
}
auto fields_of(const share& m) {
  return std::tuple(m.what, m.step, m.examples);
}
auto fields_of(const stop& m) {
  return std::tuple(m.status, m.reason);
}
auto fields_of(const leave& m) {
  return std::tuple(m.status, m.reason, m.has_quit);
}
auto fields_of(const beacon& m) {
  return std::tuple(m.number, m.knows, m.phase, m.ready, m.anchor, m.sent, m.is_late,
                    m.model_request, m.is_mending, m.is_bridge, m.step, m.age.value);
}
auto fields_of(const transfer& m) {
  return std::tuple(m.receiver, m.seq, m.oldest, m.what, m.step, m.tag,
                    std::bit_cast<uint64_t>(m.weight.value), m.age.value);
}
auto fields_of(const transfer_ack& m) {
  return std::tuple(m.receiver, m.received, m.consumed, m.answers, m.asks);
}
auto fields_of(const invitation& m) {
  return std::tuple(m.says, m.id);
}
auto fields_of(const snapshot& m) {
  return std::tuple(m.id, m.age.value);
}
auto fields_of(const peer_report& m) {
  return std::tuple(m.mark, m.step, m.weight.value, std::bit_cast<uint64_t>(m.loss.value),
                    std::bit_cast<std::array<int64_t, counter_fields.size()>>(m.counters),
                    m.has_retired, m.is_interrupted, m.had_gossip_off, m.age.value,
                    m.buffers_age.value);
}
auto fields_of(const roll_call& m) {
  return std::tuple(m.is_answer, m.asks, m.has, m.is_interrupted);
}
auto fields_of(const state_request& m) {
  return std::tuple(m.is_final, m.seen);
}
auto fields_of(const state_reply& m) {
  return std::tuple(m.is_final, m.serial, m.step, m.wants_score);
}
auto fields_of(const user_metrics& m) {
  const auto& [name, number] = m.content.metrics.at(0);
  return std::tuple(m.number, m.content.step, m.content.is_score, m.content.metrics.size(), name,
                    std::bit_cast<uint64_t>(number.value));
}

/// Everything in a message, bit for bit, found without the serialiser.
template <class Message>
auto contents_of(const Message& message) {
  std::vector<std::pair<dtype, std::string>> tensors;
  const packet whole = message;
  for_each_tensor(whole, [&](const tensor& values) {
    tensors.emplace_back(values.type(), std::string(values.data<char>(), values.size_bytes()));
  });
  const auto& head = message.head;
  return std::tuple(head.from, head.to, head.incarnation, head.bytes_sent, head.epoch,
                    fields_of(message), tensors);
}

template <class Message>
void check_round_trips(const Message& original, caf::actor_system& system) {
  const auto bytes = encoded(original);
  CHECK(encoded_size(original) == bytes.size());
  CHECK(
      (contents_of(std::get<Message>(decode(bytes).value_or(packet{}))) == contents_of(original)));

  std::vector<char> buffer;
  auto sent = caf::make_message(original);
  REQUIRE(!caf::binary_serializer(system, buffer)(sent));
  caf::message received;
  REQUIRE(!caf::binary_deserializer(system, buffer)(received));
  REQUIRE(received.match_elements<Message>());
  CHECK((contents_of(received.get_as<Message>(0)) == contents_of(original)));
}

} // namespace

TEST_CASE("every message keeps every bit, on our wire and as a CAF message") {
  const double loss = GENERATE(limits::quiet_NaN(), limits::infinity(), -limits::infinity(),
                               limits::denorm_min(), -0.0, 0.1);
  virtual_system system;
  const auto messages = one_of_each_message(loss);
  REQUIRE(messages.size() == std::variant_size_v<packet>);
  for (const auto& message : messages)
    std::visit([&](const auto& typed) { check_round_trips(typed, system.get()); }, message);
}

TEST_CASE("a message that is cut short or has bytes to spare is refused") {
  for (const auto& message : one_of_each_message()) {
    auto bytes = encoded(message);
    for (size_t size = 0; size < bytes.size(); ++size)
      REQUIRE(!decode(std::span(bytes).first(size)));
    bytes.push_back(0);
    CHECK(!decode(bytes));
  }
}

TEST_CASE("damaged bytes never make a message larger than themselves") {
  random_stream draws(1, "damage");
  for (const auto& message : one_of_each_message()) {
    for (int trial = 0; trial < 2000; ++trial) {
      auto bytes = encoded(message);
      bytes[draws.below(bytes.size())] = static_cast<char>(draws.bits());
      if (const auto damaged = decode(bytes))
        REQUIRE(encoded_size(*damaged) <= bytes.size());
    }
  }
}

} // namespace starling::test::serialization_tests
