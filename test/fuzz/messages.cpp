// One message, with its tensors inside it.

#include <starling/test/fuzz/inputs.hpp>
#include <starling/test/support/messages.hpp>

namespace starling::fuzz {
namespace {

void run_messages(std::string_view input) {
  const auto message = decode(input);
  if (!message)
    return;
  // Not the input itself: a flag or a length has several spellings.
  const auto bytes = test::encoded(*message);
  invariant(bytes.size() <= input.size(), "a message is no larger than its bytes");
  invariant(encoded_size(*message) == bytes.size(), "its size is predicted");
  const auto again = decode(bytes);
  invariant(again && test::encoded(*again) == bytes, "it survives a round trip");
}

std::vector<std::string> message_seeds() {
  std::vector<std::string> seeds;
  for (const auto& message : test::one_of_each_message()) {
    const auto bytes = test::encoded(message);
    seeds.emplace_back(bytes.begin(), bytes.end());
  }
  return seeds;
}

} // namespace

const target messages{run_messages, message_seeds};

} // namespace starling::fuzz
