#include <cstring>

#include <starling/actors/protocol/fields.hpp>
#include <starling/kernels/random.hpp>
#include <starling/test/support/catch.hpp>
#include <starling/test/support/fixture.hpp>
#include <starling/test/support/messages.hpp>

namespace starling::test::serialization_tests {
namespace {

using limits = std::numeric_limits<double>;

/// Every bit of a message, found without the serialiser.
struct contents {
  std::vector<std::string> fields;

  void add(const void* data, size_t size) {
    fields.emplace_back(static_cast<const char*>(data), size);
  }
  void operator()(const std::string& text) { fields.push_back(text); }

  void operator()(const tensor& values) {
    (*this)(values.type());
    add(values.data(), values.size_bytes());
  }

  void operator()(const saved_state& state) {
    for (const auto& [name, values] : state.tensors()) {
      (*this)(name);
      (*this)(values);
    }
  }

  template <class Item>
  void operator()(const std::optional<Item>& item) {
    if (item)
      (*this)(*item);
  }

  template <class Field>
  void operator()(const Field& field) {
    if constexpr (std::is_scalar_v<Field>)
      add(&field, sizeof(field));
    else if constexpr (std::is_aggregate_v<Field>)
      for_each_field(field, *this);
    else
      for (const auto& item : field)
        (*this)(item);
  }
};

std::vector<std::string> contents_of(const packet& message) {
  contents all{{std::string(type_of(message).name)}};
  std::visit([&](const auto& typed) { all(typed); }, message);
  return all.fields;
}

} // namespace

TEST_CASE("every message keeps every bit") {
  const double loss = GENERATE(limits::quiet_NaN(), limits::infinity(), -limits::infinity(),
                               limits::denorm_min(), -0.0, 0.1);
  const auto messages = one_of_each_message(loss);
  INFO("A new type of message needs an example in one_of_each_message, in test/support.");
  REQUIRE(messages.size() == std::variant_size_v<packet>);
  for (const auto& message : messages) {
    const auto bytes = encoded(message);
    CHECK(encoded_size(message) == bytes.size());
    CHECK(contents_of(decode(bytes).value()) == contents_of(message));
  }
}

TEST_CASE("every field and every tensor of a message is found") {
  STATIC_REQUIRE(field_count<model>() == 17);
  STATIC_REQUIRE(field_count<stop>() == 3);
  STATIC_REQUIRE(field_count<transfer_status>() == 11);
  const auto messages = one_of_each_message();
  // Four tensors of 9 floats, three of an int64, and one of 3 bytes.
  CHECK(tensor_bytes(messages.front()) == 4 * 36 + 3 * 8 + 3);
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
