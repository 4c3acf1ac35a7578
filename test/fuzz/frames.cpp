// What a connection carries: frames, the hello among them, and the description of a model in that.

#include <utility>

#include <starling/actors/protocol/serialization.hpp>
#include <starling/runtime/node/plan/model_description.hpp>
#include <starling/runtime/transport/admission/hello.hpp>
#include <starling/runtime/transport/frames/frame_reader.hpp>
#include <starling/runtime/transport/frames/outbox.hpp>
#include <starling/test/fuzz/inputs.hpp>
#include <starling/test/support/messages.hpp>
#include <starling/test/support/written_bytes.hpp>

namespace starling::fuzz {
namespace {

/// The inner layers are inputs of their own, since a change to them breaks the lengths around them.
enum layer : uint8_t { from_stranger, from_member, bare_hello, bare_description, layer_count };

constexpr size_t model_bytes = 4096;

/// As python/starling/_inventory.py writes it.
constexpr std::string_view sound_description = R"({"tensors": [
{"name": "w", "shape": [2, 3], "dtype": "float32", "aliases": ["tied"], "group": 1},
{"name": "n", "shape": [], "dtype": "int64", "aliases": []}], "frozen": {"f": "float16[4]"},
"optimizer": {"name": "SGD", "kind": "sgd", "groups": 2, "momenta": [0.9]}})";

wire::hello hello_with(std::string_view description) {
  return {.node = "east",
          .instance = 7,
          .facts = {{"run.seed", "1"}, {"the model", std::string(description), fact_topic::model}}};
}

void read_description(const std::string& text) {
  try {
    const model_description described(text);
    const auto& optimizer = described.optimizer();
    for (const auto& item : described.tensors())
      invariant(
          item.home != storage::parameters || item.group < (optimizer ? optimizer->groups : 1),
          "a parameter is in one of the groups");
    invariant(std::in_range<int64_t>(sizes_of(described.tensors()).bytes()), "no size wraps round");
    invariant(model_description::text_among(described.facts()) == text, "it is passed on whole");
  } catch (const config::error&) {
    return;
  }
}

void read_hello(std::span<const char> payload) {
  try {
    const auto theirs = wire::decode_hello(payload);
    (void)first_difference(hello_with(sound_description), theirs);
    if (const auto text = model_description::text_among(theirs.facts))
      read_description(*text);
  } catch (const wire::protocol_error&) {
    return;
  }
}

/// Throws `wire::protocol_error`.
void resume_from(wire::transfer_position acknowledged) {
  wire::outbox waiting;
  test::written_bytes first;
  waiting.add(push{.gradient = tensor::zeros(model_bytes / sizeof(float))});
  waiting.write_next(first);
  waiting.suspend();
  waiting.on_ack(acknowledged);
  test::written_bytes again;
  while (waiting.write_next(again)) {
  }
  invariant(again.all.size() <= first.all.size(), "no more is written again than there was");
}

/// All that the reader makes of a stream that arrives in pieces of this size.
std::vector<std::vector<char>> items_in(std::string_view stream, size_t piece_bytes,
                                        bool is_member) {
  wire::inbox messages(model_bytes);
  wire::frame_reader reader;
  if (is_member)
    reader.accept_messages(messages);
  std::vector<std::vector<char>> items;
  const auto note = [&](const wire::frame_reader::item& item) {
    if (const auto* message = std::get_if<packet>(&item)) {
      invariant(is_member, "a stranger's messages are refused");
      size_t bytes = 0;
      for_each_tensor(*message, [&](const tensor& values) { bytes += values.size_bytes(); });
      invariant(bytes <= model_bytes, "the tensors are within the limit");
      items.push_back(test::encoded(*message));
      return;
    }
    if (const auto* acknowledged = std::get_if<wire::transfer_position>(&item)) {
      resume_from(*acknowledged);
      wire::append_record(items.emplace_back(), *acknowledged);
      return;
    }
    const auto& said = std::get<wire::handshake_frame>(item);
    items.push_back(said.payload);
    if (said.kind == wire::frame_kind::hello)
      read_hello(said.payload);
  };
  try {
    for (size_t first = 0; first < stream.size(); first += piece_bytes)
      for (std::span<const char> piece = stream.substr(first, piece_bytes); !piece.empty();)
        if (const auto item = reader.read(piece))
          note(*item);
  } catch (const wire::protocol_error& failure) {
    const std::string_view reason = failure.what();
    items.emplace_back(reason.begin(), reason.end());
  }
  return items;
}

void run_frames(std::string_view input) {
  const size_t chosen = take_choice(input, layer_count);
  if (chosen == bare_hello)
    read_hello(input);
  else if (chosen == bare_description)
    read_hello(encode_hello(hello_with(input)));
  else
    invariant(items_in(input, input.size(), chosen == from_member) ==
                  items_in(input, 1 + input.size() % 11, chosen == from_member),
              "it does not matter how a stream is cut up");
}

std::vector<std::string> frame_seeds() {
  const auto greeting = encode_hello(hello_with(sound_description));
  test::written_bytes framed;
  write_frame(framed, wire::frame_kind::hello, greeting);
  std::vector seeds{with_choice(from_stranger, framed.all), with_choice(bare_hello, greeting),
                    with_choice(bare_description, sound_description)};
  for (const auto& message : test::one_of_each_message()) {
    wire::outbox waiting;
    test::written_bytes stream;
    waiting.add(message);
    waiting.add_ack({.bytes = 100});
    waiting.write_next(stream);
    waiting.add(heartbeat{}); // It overtakes any chunks.
    while (waiting.write_next(stream)) {
    }
    seeds.push_back(with_choice(from_member, stream.all));
  }
  return seeds;
}

} // namespace

const target frames{run_frames, frame_seeds};

} // namespace starling::fuzz
