#include <starling/actors/protocol/model_delta.hpp>
#include <starling/actors/protocol/momentum_masks.hpp>
#include <starling/actors/worker/ledger.hpp>
#include <starling/kernels/memory_pool.hpp>
#include <starling/kernels/random.hpp>
#include <starling/test/support/catch.hpp>
#include <starling/test/support/fixture.hpp>

namespace starling::test::compression_tests {
namespace {

using strings = std::vector<std::string>;

compression::settings compressed_by(const std::string& keys, strings more = {}) {
  more.push_back("compression={" + keys + "}");
  return settings(1, more).training.compressed;
}

tensor noise(size_t size, uint64_t seed) {
  random_stream draws(seed, "noise");
  floats values(size);
  std::ranges::generate(values, [&] { return static_cast<float>(draws.normal()); });
  return tensor_of(values);
}

std::vector<std::string> every_codec() {
  return {"kind='local_topk', k=7",
          "kind='local_topk', k=7, values='int8', block_size=4",
          "kind='local_topk', k=0.5, values='bf16'",
          "kind='local_topk', k=300",
          "kind='sketch', k=7, columns=20",
          "kind='sign'",
          "kind='int8'",
          "kind='int4', block_size=6",
          "kind='bf16'",
          "kind='fp16'"};
}

push push_of(const pipeline& server, int worker, const tensor& gradient, int64_t examples = 1) {
  return {.head = {member::worker(worker)},
          .seq = server.seq_due(worker),
          .version = server.version(),
          .gradient = server.codecs().upload->encode(gradient),
          .examples = examples};
}

floats trained_with(const std::string& keys, device where = {}) {
  pipeline server(settings(2, {"protocol.kind=sync", "compression={" + keys + "}"}).training,
                  {noise(300, 0).to(where)});
  for (uint64_t seed = 1; seed <= 10; ++seed) {
    server.judge(push_of(server, static_cast<int>(seed % 2), noise(300, seed).to(where)), 2);
    server.advance(2);
  }
  REQUIRE(server.version() == 5);
  return values_of(server.model().parameters);
}

} // namespace

TEST_CASE("a payload is as large as its codec says, and any damage is refused or harmless") {
  const auto keys = GENERATE(from_range(every_codec()));
  INFO(keys);
  const compression codecs(compressed_by(keys), 300);
  const auto payload = codecs.upload->encode(noise(300, 1));
  CHECK(is_near(static_cast<double>(payload.size_bytes()),
                static_cast<double>(codecs.upload->usual_bytes()), 2, 0));
  REQUIRE(codecs.upload->decode(payload, {}).result == outcome::accepted);
  for (const float wild : {NAN, INFINITY}) {
    auto values = noise(300, 1);
    values.mutable_data()[123] = wild;
    CHECK(codecs.upload->decode(codecs.upload->encode(values), {}).result == outcome::non_finite);
  }
  CHECK(codecs.upload->decode(noise(299, 1), {}).result == outcome::malformed);
  random_stream draws(1, "damage");
  for (int trial = 0; trial < 2000; ++trial) {
    std::vector bytes(payload.data<uint8_t>(), payload.data<uint8_t>() + payload.size_bytes());
    bytes[draws.below(1 + draws.below(bytes.size()))] = static_cast<uint8_t>(draws.bits());
    const bool is_cut = trial % 4 == 0;
    bytes.resize(is_cut ? 1 + draws.below(bytes.size() - 1) : bytes.size());
    const auto values = codecs.upload->decode(bytes_of(bytes), {});
    if (values.result != outcome::accepted)
      continue;
    REQUIRE(!is_cut);
    REQUIRE(values.to_dense({}).size() == 300);
    REQUIRE(kernels::all_finite(values.to_dense({})));
  }
}

TEST_CASE("a dense payload is no way round k") {
  const compression codecs(compressed_by("kind='local_topk', k=7"), 300);
  CHECK(codecs.upload->decode(noise(300, 1), {}).result == outcome::malformed);
}

TEST_CASE("k is a fraction below 1, and a count from there on") {
  CHECK(compression(compressed_by("kind='true_topk', k=0.29"), 100).k == 29);
  CHECK(compression(compressed_by("kind='true_topk', k=1e-9"), 100).k == 1);
  CHECK(compression(compressed_by("kind='true_topk', k=3.0"), 100).k == 3);
  require_mention(message_of<config::error>([] { compressed_by("kind='true_topk', k=2.5"); }),
                  "a whole count");
}

TEST_CASE("top-k of all values is no compression") {
  require_near(trained_with("kind='local_topk', k=300"), trained_with(""));
  require_near(trained_with("kind='true_topk', k=300"), trained_with(""));
}

TEST_CASE("a server on a GPU decodes and selects as one on a CPU does", "[cuda]") {
  if (!has_gpu())
    return;
  for (const auto& keys : every_codec())
    if (keys.find("sketch") == keys.npos) // Its sums round otherwise, which can break a tie.
      require_near(trained_with(keys, {0}), trained_with(keys));
  require_near(trained_with("kind='true_topk', k=7", {0}), trained_with("kind='true_topk', k=7"));
}

TEST_CASE("a server adds sparse updates without making any dense") {
  constexpr size_t size = 100'000;
  pipeline server(
      settings(8, {"protocol.kind=sync", "compression={kind='local_topk', k=10}"}).training,
      {tensor::zeros(size)});
  std::vector<push> pushes(8);
  for (int worker = 0; worker < 8; ++worker)
    pushes[worker] = push_of(server, worker, noise(size, worker));
  const size_t borrowed = kernels::bytes_borrowed_by([&] {
    for (const auto& message : pushes)
      server.judge(message, 8);
    REQUIRE(server.advance(8));
  });
  CHECK(borrowed < 1.1 * size * sizeof(float)); // The new snapshot.
}

TEST_CASE("gradients count by their examples, unless workers may lie") {
  const bool is_robust = GENERATE(false, true);
  pipeline server(
      settings(2, {"protocol.kind=sync", "optimizer.lr=1", "aggregation={rule='mean', quorum=2}",
                   is_robust ? "aggregation.byzantine=1" : "aggregation.byzantine=0"})
          .training,
      {tensor_of({0})});
  server.judge(push_of(server, 0, tensor_of({4}), 30), 2);
  server.judge(push_of(server, 1, tensor_of({8}), 10), 2);
  REQUIRE(server.advance(2));
  CHECK(values_of(server.model().parameters) == floats{is_robust ? -6.0F : -5.0F});
}

TEST_CASE("sparse gradients that wait for their update survive a checkpoint") {
  const auto given =
      settings(2, {"protocol.kind=sync", "compression={kind='local_topk', k=1}", "optimizer.lr=2"})
          .training;
  pipeline first(given, {tensor::zeros(9)});
  first.judge(push_of(first, 0, tensor_of({1, 2, 0, 0, 0, 0, 0, 0, 0})), 2);
  pipeline second(given, {tensor::zeros(9)});
  second.restore(first.save());
  second.judge(push_of(second, 1, tensor::zeros(9)), 2);
  REQUIRE(second.advance(2));
  CHECK(values_of(second.model().parameters) == floats{0, -2, 0, 0, 0, 0, 0, 0, 0});
  CHECK(second.records().at(0).kept_seq == 1);
}

TEST_CASE("the pushes of a round that is lost count as unused") {
  pipeline server(
      settings(3, {"protocol.kind=sync", "aggregation={rule='median', byzantine=1, quorum=3}"})
          .training,
      {tensor_of({0})});
  server.judge(push_of(server, 0, tensor_of({1})), 3);
  CHECK(server.records().at(0).kept_seq == 1);
  for (const int worker : {1, 2})
    server.judge(push_of(server, worker, tensor_of({NAN})), 3);
  CHECK(!server.advance(3));
  CHECK(server.records().at(0).kept_seq == 0);
}

TEST_CASE("a residual never keeps a NaN") {
  const gradient_filter filter({.momentum = 0.5}, compressed_by("kind='local_topk', k=1"), 3);
  const auto state = filter.apply({}, {tensor_of({3e38F, 2e38F, 1})}).after;
  const auto spared = filter.apply(state, {tensor_of({0, NAN, 0})});
  CHECK(spared.payload.empty());
  CHECK(values_of(spared.after.residual) == floats{0, 2e38F, 1});
  const auto overflowed = filter.apply(state, {tensor_of({0, 2e38F, 0})});
  CHECK(overflowed.payload.empty());
  CHECK(overflowed.after.residual.empty());
  CHECK(overflowed.after.momentum.empty());
}

TEST_CASE("what rounding takes from the values that are sent stays in the residual") {
  const gradient_filter filter({}, compressed_by("kind='local_topk', k=1, values='bf16'"), 4);
  CHECK(values_of(filter.apply({}, {tensor_of({257, 5, 0, 0})}).after.residual) ==
        floats{1, 5, 0, 0});
}

TEST_CASE("a saved ledger serves a server from before its last push, or after it") {
  const gradient_filter filter({}, compressed_by("kind='local_topk', k=1"), 4);
  ledger book;
  for (const int64_t seq : {1, 2}) {
    book.settle({.next_seq = seq, .kept_seq = seq - 1}, filter);
    const auto [payload, after] = filter.apply(book.settled().filter, {tensor_of({5, 2, 0, 0})});
    book.record({.filter = after, .kept_seq = seq}, payload);
  }
  const auto residual_with = [&](receipt known) {
    CHECK(ledger::saved_matches(book.save(), known.kept_seq));
    auto loaded = ledger::load(book.save(), tensor::zeros(4));
    loaded.settle(known, filter);
    return values_of(loaded.settled().filter.residual);
  };
  CHECK(residual_with({.next_seq = 2, .kept_seq = 1}) == floats{0, 2, 0, 0});
  CHECK(residual_with({.next_seq = 3, .kept_seq = 1}) == floats{5, 4, 0, 0});
  CHECK(residual_with({.next_seq = 3, .kept_seq = 2}) == floats{0, 4, 0, 0});
  CHECK(!ledger::saved_matches(book.save(), 3));
}

TEST_CASE("a top-k download reaches a model that stands still") {
  const compression codecs(compressed_by("download='topk', k=7"), 30);
  change_maker maker(codecs.download);
  const auto target = noise(30, 1);
  model_copy copy{100, noise(30, 2)};
  for (int fetch = 0; fetch < 5; ++fetch) {
    CHECK(values_of(copy.parameters) != values_of(target));
    model message{.values = {target}};
    maker.shrink(message, copy);
    REQUIRE(copy.follow(message, codecs, 30));
  }
  require_near(values_of(copy.parameters), values_of(target));
}

TEST_CASE("an exact download is sparse while that is smaller, and loses no bit") {
  const compression codecs({}, 100);
  change_maker maker(nullptr);
  model_copy copy{100, noise(100, 1)};
  auto target = kernels::scaled(1, copy.parameters);
  target.mutable_data()[3] = 0;
  target.mutable_data()[70] = 1e-30F;
  for (const auto& [next, bytes] : {std::pair{target, 14U}, {noise(100, 2), 400U}}) {
    model message{.values = {next}};
    maker.shrink(message, copy);
    CHECK(message.values.parameters.size_bytes() == bytes);
    auto again = message;
    REQUIRE(copy.follow(message, codecs, 100));
    CHECK(values_of(copy.parameters) == values_of(next));
    CHECK(copy.follow(again, codecs, 100) == (bytes == 400)); // A change fits only its own base.
  }
}

TEST_CASE("a server builds only on the copy that a worker has acknowledged") {
  copy_tracker copy;
  copy.offer({5, tensor_of({1})});
  copy.acknowledge(0);
  CHECK((copy.is_waiting() && copy.acknowledged().serial == 0));
  copy.acknowledge(5);
  copy.offer({8, tensor_of({2})});
  copy.acknowledge(3); // Delayed.
  CHECK((copy.is_waiting() && copy.acknowledged().serial == 5));
  copy.acknowledge(7); // A copy that the server has forgotten.
  CHECK(copy.acknowledged().serial == 0);
}

TEST_CASE("a mask is sent until it has arrived, and needs more servers than may lie") {
  pending_masks masks;
  masks.add(4, std::make_shared<sparse_vector>(sparse_vector{9, {1, 2}, {-3, 1}}));
  masks.add(6, std::make_shared<sparse_vector>(sparse_vector{9, {2, 8}, {-1, 1}}));
  std::vector<model> offers(3);
  masks.attach_to(offers[0]);
  masks.note_delivery(5);
  masks.attach_to(offers[1]);
  masks.note_delivery(6);
  masks.attach_to(offers[2]);
  CHECK(offers[2].mask.empty());
  CHECK(agreed_mask(offers, 5, 9, 0) == std::vector<uint32_t>{1, 2, 8});
  CHECK(agreed_mask(offers, 5, 9, 1) == std::vector<uint32_t>{2, 8});
  CHECK(agreed_mask(offers, 6, 9, 0).empty());
}

} // namespace starling::test::compression_tests
