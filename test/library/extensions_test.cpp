#include <nlohmann/json.hpp>

#include <starling/extensions.hpp>
#include <starling/test/support/catch.hpp>
#include <starling/testing.hpp>

namespace starling::test::extensions_tests {
namespace {

using floats = std::vector<float>;
using strings = std::vector<std::string>;

constexpr auto three_workers = R"(
  run.steps = 1
  optimizer.lr = 1
  protocol.kind = "sync"
  node = [{name = "all", servers = 1, workers = 3}]
)";

testing::cluster cluster_with(const strings& settings) {
  return {three_workers,
          {0, 0},
          [](const auto& work) { return floats{1.5F * static_cast<float>(work.rank + 1), -3}; },
          settings};
}

floats result_with(const strings& settings) {
  auto run = cluster_with(settings);
  const auto end = run.finish();
  REQUIRE(end.reason.empty());
  return run.parameters();
}

std::string refusal_of(const strings& settings) {
  return message_of<setup_error>([&] { cluster_with(settings); });
}

floats pick_row(const custom_rule::input& round) {
  const auto row = round.gradients[static_cast<size_t>(round.keys.at("row"))];
  return {row.begin(), row.end()};
}

/// Whole numbers, towards zero.
custom_codec truncating() {
  return {.name = "truncate",
          .bytes_max = [](size_t size, const auto& /*keys*/) { return size; },
          .encode =
              [](auto values, const auto& /*keys*/) {
                std::vector<uint8_t> bytes(values.size());
                std::ranges::transform(values, bytes.begin(),
                                       [](float value) { return static_cast<int>(value) + 128; });
                return bytes;
              },
          .decode =
              [](auto bytes, auto values, const auto& /*keys*/) {
                std::ranges::transform(bytes, values.begin(),
                                       [](int byte) { return static_cast<float>(byte - 128); });
                return bytes.size() == values.size();
              }};
}

} // namespace

TEST_CASE("a registered rule gets its rows by sender, and its keys from the file") {
  register_rule({.name = "pick", .aggregate = pick_row, .keys = {{"row", 0}}});
  CHECK(result_with({"aggregation.rule=pick"}) == floats{-1.5, 3});
  CHECK(result_with({"aggregation={rule='PICK', row=2}"}) == floats{-4.5, 3});
  require_mention(refusal_of({"aggregation={rule='median', row=2}"}),
                  R"(only for aggregation.rule = "pick")");
  require_mention(refusal_of({"aggregation={rule='pick', byzantine=2}"}), "5");
}

TEST_CASE("a registered attack sees the honest gradients") {
  register_attack({.name = "cancel", .forge = [](const custom_attack::input& known) {
                     return floats{-known.honest[0][0] - known.honest[1][0], known.own[1]};
                   }});
  CHECK(result_with({"fault=[{kind='attack', targets=['worker-2'], attack='cancel'}]"}) ==
        floats{0, 3});
}

TEST_CASE("a registered staleness rule weighs and rejects") {
  register_staleness_rule({.name = "fresh_only", .weigh = [](const auto& push) {
                             return push.staleness == 0 ? std::optional(0.5) : std::nullopt;
                           }});
  auto run = cluster_with({"protocol.kind=async", "staleness.rule=fresh_only", "run.steps=6"});
  REQUIRE(run.finish().status == "finished");
  CHECK(run.parameters()[1] == 6 * 0.5 * 3);
  CHECK(nlohmann::json::parse(run.summary())["rejected"]["stale"].get<int>() > 0);
}

TEST_CASE("error feedback makes up for what a registered codec drops") {
  register_codec(truncating());
  require_near(result_with({"compression.kind=truncate", "run.steps=2"}), floats{-6, 6});
  require_near(result_with({"compression={kind='truncate', error_feedback=false}", "run.steps=2"}),
               floats{-16.0F / 3, 6});
}

TEST_CASE("an extension that goes wrong ends the run with its name or its words") {
  register_rule({.name = "short", .aggregate = [](const auto& /*round*/) { return floats{1}; }});
  require_mention(cluster_with({"aggregation.rule=short"}).finish().reason,
                  "short has returned 1 values");
  register_attack({.name = "throws", .forge = [](const auto& /*known*/) -> floats {
                     throw std::runtime_error("no idea");
                   }});
  auto attacked = cluster_with({"fault=[{kind='attack', attack='throws', targets=['worker-2']}]"});
  require_mention(message_of<std::runtime_error>([&] { attacked.finish(); }), "no idea");
  auto codec = truncating();
  codec.bytes_max = [](size_t /*size*/, const auto& /*keys*/) { return 1; };
  register_codec(codec);
  require_mention(cluster_with({"compression.kind=truncate"}).finish().reason, "bytes_max");
}

TEST_CASE("a name must be free, and fit for a file") {
  const auto refusal = [](custom_rule rule) {
    return message_of<setup_error>([&] { register_rule(rule); });
  };
  require_mention(refusal({.name = "krum", .aggregate = pick_row}), "is built in");
  require_mention(refusal({.name = "My rule", .aggregate = pick_row}), "lower-case");
  require_mention(refusal({.name = "idle"}), "lacks a function");
}

} // namespace starling::test::extensions_tests
