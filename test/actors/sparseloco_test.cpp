#include <starling/actors/algorithms/aggregation/rows.hpp>
#include <starling/actors/algorithms/codecs/sparseloco.hpp>
#include <starling/kernels/random.hpp>
#include <starling/test/support/catch.hpp>
#include <starling/test/support/fixture.hpp>

namespace starling::test::sparseloco_tests {
namespace {

using bytes = std::vector<uint8_t>;

tensor payload_of(const bytes& content) {
  auto payload = tensor::uninitialized(content.size(), {}, dtype::uint8);
  std::ranges::copy(content, payload.mutable_data<uint8_t>());
  return payload;
}

bytes bytes_in(const tensor& payload) {
  return {payload.data<uint8_t>(), payload.data<uint8_t>() + payload.size()};
}

floats drawn(size_t size, random_stream& draws) {
  floats values(size);
  std::ranges::generate(values, [&] { return static_cast<float>(draws.uniform(-1, 1)); });
  return values;
}

} // namespace

TEST_CASE("sparseloco sends the largest values of a chunk as one of two levels") {
  const auto codec = make_sparseloco_codec(std::array{slice{.size = 8}}, 0.5);
  const auto there_and_back = [&](const floats& values) {
    return values_of(codec->decode(codec->encode(tensor_of(values)), {}).to_dense({}));
  };
  CHECK(there_and_back({0.5, -9, 1, 2, 0, 7, -1, 0.25}) == floats{0, -8, 1.5, 1.5, 0, 8, 0, 0});
  CHECK(there_and_back({0, 0, 3, 0, 0, 0, 0, 0}) == floats{0, 0, 3, 0, 0, 0, 0, 0});
  CHECK(there_and_back(floats(8)) == floats(8));
  // The form; full; the levels 1.5 and 8; and four times a gap in unary, with a code.
  CHECK(bytes_in(codec->encode(tensor_of({0.5, -9, 1, 2, 0, 7, -1, 0.25}))) ==
        bytes{0x03, 0x81, 0x7F, 0x00, 0x41, 0x4F, 0x0C});
  for (const float bad : {NAN, INFINITY, 3.4e38F})
    CHECK(codec->decode(codec->encode(tensor_of({bad, 0, 0, 0, 0, 0, 0, 0})), {}).result ==
          outcome::non_finite);
}

TEST_CASE("sparseloco takes about the bytes that it predicts, for any shapes") {
  random_stream draws(1, "shapes");
  for (int trial = 0; trial < 40; ++trial) {
    std::vector<slice> tensors(1 + draws.below(3));
    size_t size = 0;
    for (auto& own : tensors) {
      own.row_size = draws.below(3) == 0 ? 1 : 1 + draws.below(200);
      size += own.size = own.row_size * draws.below(300);
    }
    const auto values = drawn(size, draws);
    const auto codec = make_sparseloco_codec(tensors, std::pow(2, draws.uniform(-9, 0)));
    const auto payload = codec->encode(tensor_of(values));
    const auto back = codec->decode(payload, {});
    REQUIRE(back.result == outcome::accepted);
    CHECK(payload.size() == Approx(codec->usual_bytes()).epsilon(0.05).margin(8));
    const auto& [decoded_size, indices, sent] = *back.sparse;
    REQUIRE(std::ranges::adjacent_find(indices, std::greater_equal{}) == indices.end());
    REQUIRE(std::ranges::equal(indices, sent, [&](uint32_t index, float value) {
      return std::signbit(values.at(index)) == std::signbit(value);
    }));
  }
}

TEST_CASE("sparseloco rejects a payload that is cut, padded or out of bounds") {
  random_stream draws(2, "damage");
  const std::array tensors{slice{.size = 7000, .row_size = 70}};
  const auto codec = make_sparseloco_codec(tensors, 0.01);
  const auto sound = bytes_in(codec->encode(tensor_of(drawn(7000, draws))));
  const auto outcome_of = [&](const bytes& content) {
    return codec->decode(payload_of(content), {}).result;
  };
  for (auto end = sound.begin() + 1; end != sound.end(); ++end)
    REQUIRE(outcome_of({sound.begin(), end}) == outcome::malformed);
  auto longer = sound;
  longer.push_back(0);
  CHECK(outcome_of(longer) == outcome::malformed);
  CHECK(codec->decode(tensor::zeros(7000), {}).result == outcome::malformed);
  for (size_t bit = 0; bit < 8 * sound.size(); ++bit) {
    auto damaged = sound;
    damaged[bit / 8] ^= 1U << (bit % 8);
    if (const auto found = codec->decode(payload_of(damaged), {}); found.sparse)
      REQUIRE((found.sparse->indices.size() <= 71 && kernels::all_finite(found.to_dense({}))));
  }
}

TEST_CASE("the mean over senders weighs each value among the rows that have it") {
  const auto row = [](int64_t examples, sparse_vector entries) {
    return admitted_row{.examples = examples,
                        .sparse = std::make_shared<sparse_vector>(std::move(entries))};
  };
  const std::array rows{row(1, {4, {0, 1}, {8, 4}}), row(3, {4, {1, 3}, {8, -2}})};
  CHECK(*mean_of(rows, true).sparse == sparse_vector{4, {0, 1, 3}, {8, 7, -2}});
  CHECK(*mean_of(rows).sparse == sparse_vector{4, {0, 1, 3}, {2, 7, -1.5}});
}

} // namespace starling::test::sparseloco_tests
