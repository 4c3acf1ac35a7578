#include <starling/kernels/random.hpp>
#include <starling/runtime/transport/admission/hello.hpp>
#include <starling/runtime/transport/frames/frame_reader.hpp>
#include <starling/runtime/transport/frames/outbox.hpp>
#include <starling/runtime/transport/routes/backlog.hpp>
#include <starling/test/support/catch.hpp>
#include <starling/test/support/messages.hpp>
#include <starling/test/support/written_bytes.hpp>

namespace starling::test::frames_tests {
namespace {

using namespace wire;
using bytes = std::vector<char>;

constexpr size_t large_size = 200'000; // Four chunks.
constexpr size_t bytes_max = large_size * sizeof(float);

model large_model(int64_t seq, int rank = 0, size_t size = large_size) {
  auto values = tensor::uninitialized(size);
  std::iota(values.mutable_data(), values.mutable_data() + size, static_cast<float>(seq));
  return {.head = {.to = member::worker(rank)}, .seq = seq, .values = {values}};
}

bytes drained(outbox& queue, written_bytes out = {}) {
  while (queue.write_next(out)) {
  }
  return std::move(out.all);
}

bytes written(const std::vector<packet>& messages) {
  outbox queue;
  bytes out;
  for (const auto& message : messages) {
    queue.add(message);
    std::ranges::copy(drained(queue), std::back_inserter(out));
  }
  return out;
}

/// Reads in random pieces of up to `piece_max` bytes, and returns the messages re-encoded.
std::vector<bytes> read_all(std::span<const char> stream, size_t piece_max = 100'000) {
  random_stream draws(1, "pieces");
  frame_reader reader;
  reader.accept_messages(bytes_max);
  std::vector<bytes> messages;
  while (!stream.empty()) {
    auto piece = stream.first(std::min(stream.size(), 1 + draws.below(piece_max)));
    stream = stream.subspan(piece.size());
    while (!piece.empty())
      if (const auto item = reader.read(piece); item && std::holds_alternative<packet>(*item))
        messages.push_back(encoded(std::get<packet>(*item)));
  }
  return messages;
}

std::vector<bytes> all_encoded(const std::vector<packet>& messages) {
  std::vector<bytes> all;
  std::ranges::transform(messages, std::back_inserter(all), encoded);
  return all;
}

std::string error_in(const bytes& stream) {
  return message_of<protocol_error>([&] { read_all(stream); });
}

} // namespace

TEST_CASE("messages arrive whole, however the stream is cut") {
  auto messages = one_of_each_message();
  messages.emplace_back(large_model(1));
  messages.emplace_back(model{});
  CHECK((read_all(written(messages), GENERATE(1, 7, 1'000'000)) == all_encoded(messages)));
}

TEST_CASE("a heartbeat overtakes a tensor, and a verdict stays behind it") {
  outbox queue;
  queue.add(large_model(1));
  written_bytes out;
  queue.write_next(out);
  CHECK(out.all.size() < chunk_bytes + encoded_size(model{}) + 100);
  queue.add(verdict{});
  queue.add(heartbeat{});
  CHECK((read_all(drained(queue, out)) == all_encoded({heartbeat{}, large_model(1), verdict{}})));
}

TEST_CASE("a newer message replaces one that still waits, so a stalled queue does not grow") {
  outbox queue;
  const envelope to_first{.to = member::worker(0)};
  queue.add(verdict{.head = to_first});
  queue.add(large_model(1, 1));
  for (int seq = 1; seq <= 50; ++seq) {
    queue.add(large_model(seq));
    queue.add(verdict{.head = to_first, .seq = seq});
    queue.add(heartbeat{});
  }
  CHECK(queue.size() == 4);
  CHECK((read_all(drained(queue)) == all_encoded({heartbeat{}, large_model(1, 1), large_model(50),
                                                  verdict{.head = to_first, .seq = 50}})));
}

TEST_CASE("a question that is repeated while it waits keeps its turn") {
  const envelope other{member::worker(1), member::server(0)};
  outbox queue;
  queue.add(pull{.seq = 1});
  queue.add(pull{.head = other});
  queue.add(pull{.seq = 2});
  CHECK((read_all(drained(queue)) == all_encoded({pull{.seq = 2}, pull{.head = other}})));
}

TEST_CASE("after a broken connection, the next one starts with a whole message") {
  outbox queue;
  queue.add(large_model(1));
  queue.add(pull{});
  written_bytes lost;
  queue.write_next(lost);
  queue.abandon_transfer();
  CHECK((read_all(drained(queue)) == all_encoded({pull{}})));
}

TEST_CASE("a length is checked before anything is allocated for it") {
  require_mention(error_in({'\xff', '\xff', '\xff', '\xff', 5}), "over the limit");
  require_mention(error_in(written({large_model(1, 0, large_size + 1)})), "larger than the model");
  require_mention(error_in({1, 0, 0, 0, 6, 0}), "belong to no tensor");
  require_mention(error_in({'G', 'E', 'T', ' ', '/'}), "does not speak");
  require_mention(error_in({0, 0, 0, 0, 5}), "malformed");
}

TEST_CASE("a node's backlog fills until the tokens behind its messages are let go") {
  backlog waiting(1000);
  std::map<member, std::vector<std::shared_ptr<void>>> mailboxes;
  const auto send = [&](member to, std::shared_ptr<void> token) {
    mailboxes[to].push_back(std::move(token));
  };
  for (int count = 0; count < 10; ++count) {
    CHECK(!waiting.is_full());
    waiting.add(member::worker(count % 2), 100, send);
  }
  CHECK(waiting.is_full());
  mailboxes.erase(member::worker(0));
  CHECK(waiting.is_full());
  mailboxes.erase(member::worker(1));
  CHECK(!waiting.is_full());
}

TEST_CASE("nothing but a greeting is read before the handshake") {
  const auto stream = written({heartbeat{}});
  std::span<const char> rest = stream;
  CHECK_THROWS_AS(frame_reader().read(rest), protocol_error);
}

TEST_CASE("a damaged stream is read or refused, and nothing else") {
  const auto whole = written(one_of_each_message());
  random_stream draws(1, "damage");
  int refused = 0;
  for (int trial = 0; trial < 5000; ++trial) {
    auto stream = whole;
    stream[draws.below(stream.size())] = static_cast<char>(draws.bits());
    refused += error_in(stream).starts_with("it ") ? 1 : 0;
  }
  CHECK(refused > 500);
}

TEST_CASE("the advice for a difference follows from the fact's topic, and not from its name") {
  const auto advice_for = [](const fact& theirs) {
    return first_difference(hello{}, decode_hello(encode_hello({.facts = {theirs}}))).value_or("");
  };
  require_mention(advice_for({"w", "1", fact_topic::model}), "build the model alike");
  require_mention(advice_for({"the model", "1", fact_topic::setting}), "same cluster file");
}

TEST_CASE("a handshake names the first difference") {
  const hello hub{.node = "hub", .facts = {{"run.seed", "1"}, {"optimizer.lr", "0.1"}}};
  auto other = decode_hello(encode_hello(hub));
  other.node = "edge";
  CHECK(!first_difference(hub, other));
  other.facts.push_back({"optimizer.clip", "1.0"});
  require_mention(first_difference(hub, other).value_or(""), "optimizer.clip is not set on hub");
  other.facts[1].value = "0.2";
  require_mention(first_difference(hub, other).value_or(""), "lr is 0.1 on hub but 0.2 on edge");
  ++other.version;
  require_mention(first_difference(hub, decode_hello(encode_hello(other))).value_or(""),
                  "version " + std::to_string(other.version));
  CHECK_THROWS_AS(decode_hello(bytes(40, 'x')), protocol_error);
}

} // namespace starling::test::frames_tests
