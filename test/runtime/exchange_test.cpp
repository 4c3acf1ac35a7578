#include <fmt/format.h>

#include <starling/actors/algorithms/codecs/fragment_codec.hpp>
#include <starling/actors/server/share_balancer.hpp>
#include <starling/test/support/simulated.hpp>

namespace starling::test::exchange_tests {
namespace {

using strings = std::vector<std::string>;

constexpr auto cluster_file = R"(
  run.steps = 30
  model.kind = "linear"
  data = { kind = "regression", batch = 4, features = 2000 }
  optimizer = { lr = 0.0002 }
  network.timeout = "200ms"
  exchange.kind = "partitioned"
  node = [{ name = "hub", servers = 1 }, { name = "edge", count = 5, workers = 1 }]
)";

simulated_run simulate(strings assignments, const std::string& faults = "") {
  return simulate_soundly(cluster_file, faults, std::move(assignments));
}

strings with(strings assignments, const std::string& more) {
  assignments.push_back(more);
  return assignments;
}

strings three_servers() {
  return {"node=[{name='hub',servers=1,count=3},{name='edge',count=9,workers=1}]",
          "compression.block_size=16", "compression.kind=int8", "aggregation.byzantine=1",
          "aggregation.quorum=9"};
}

} // namespace

TEST_CASE("fragments cover a gradient once, and their payloads are those of their values") {
  using enum config::codec_kind;
  random_stream draws(1, "fragments");
  for (int trial = 0; trial < 200; ++trial) {
    const auto kind = std::array{none, bf16, fp16, int8, int4}.at(draws.below(5));
    const size_t block = (1 + draws.below(40)) * (kind == int4 ? 2 : 1);
    const size_t owners = 1 + draws.below(9);
    floats values(1 + draws.below(900));
    std::ranges::generate(values, [&] { return static_cast<float>(draws.uniform(-9, 9)); });
    const auto whole = tensor_of(values);
    const fragment_layout cuts(values.size(), block, 1 + draws.below(300));
    const fragment_codec codec(kind, block);
    size_t covered = 0;
    for (size_t index = 0; index < cuts.buckets(); ++index) {
      const auto bucket = cuts.bucket(index);
      const auto payload = codec.part_of(codec.encode(whole), values.size(), bucket);
      for (size_t owner = 0; owner < owners; ++owner) {
        const auto part = cuts.fragment(index, fragment_layout::share_scale * owner / owners,
                                        fragment_layout::share_scale * (owner + 1) / owners);
        REQUIRE(bucket.first + part.first == std::exchange(covered, covered + part.size));
        if (part.size > 0)
          REQUIRE(have_same_bits(codec.part_of(payload, bucket.size, part),
                                 codec.encode(whole.part(covered - part.size, part.size))));
      }
    }
    REQUIRE(covered == values.size());
  }
}

TEST_CASE("partitioned and star runs give the same bits") {
  const auto keys = GENERATE(
      strings{}, strings{"optimizer.kind=adamw", "optimizer.clip=1", "optimizer.schedule=cosine"},
      strings{"compression.kind=int8", "optimizer.momentum=0.5"}, strings{"compression.kind=bf16"},
      strings{"worker.local_steps=3", "worker.optimizer.lr=0.0002", "optimizer.lr=0.7"},
      strings{"protocol.global_batch=12"}, strings{"protocol.global_batch=28"},
      strings{"node=[{name='hub',servers=1,count=3},{name='a',workers=4},"
              "{name='b',workers=1,address='localhost:1'}]"},
      strings{"model={kind='synthetic',parameters=1600000}", "data=", "run.steps=3",
              "network.timeout=5s"});
  CAPTURE(keys);
  const auto run = simulate(keys);
  CHECK(run.result.end.status == run_status::finished);
  CHECK(run.theta() == simulate(with(keys, "exchange.kind=star")).theta());
}

TEST_CASE("a large aggregate that waits for its gradient's memory has the same bits") {
  const strings keys{"model={kind='synthetic',parameters=17000000}", "data=", "run.steps=2",
                     "network.timeout=30s", "node.1.count=2"};
  CHECK(have_same_bits(simulate(keys).result.final_model.parameters,
                       simulate(with(keys, "exchange.kind=star")).result.final_model.parameters));
}

TEST_CASE("a partitioned run that is interrupted in a round resumes to the same bits") {
  const auto calm = simulate({"optimizer.momentum=0.5"});
  for (int at = 50; at < 70; at += 2)
    CHECK(simulated_run(cluster_file, {"optimizer.momentum=0.5"}, std::chrono::milliseconds(at))
              .theta() == calm.theta());
}

TEST_CASE("a quorum leaves a slow owner's gradient out, and it still sums") {
  const auto run =
      simulate({"aggregation.quorum=4"}, "{ kind = 'slow', targets = ['worker-2'], factor = 10 }");
  CHECK(run.result.steps == 30);
  CHECK(run.result.records.at(2).applied == 0);
  CHECK(run.theta() == simulate({"aggregation.quorum=4", "exchange.kind=star"},
                                "{ kind = 'slow', targets = ['worker-2'], factor = 10 }")
                           .theta());
}

TEST_CASE("no node sends much more than two models in a step") {
  const int workers = GENERATE(2, 8, 64);
  const auto sent_in = [&](int steps) {
    const auto run =
        simulate({"model={kind='synthetic',parameters=262144}", "data=", "network.timeout=5s",
                  fmt::format("run.steps={}", steps), fmt::format("node.1.count={}", workers)});
    return std::pair(static_cast<double>(run.result.bytes_up) / workers,
                     static_cast<double>(run.result.bytes_down));
  };
  const auto [brief, long_run] = std::pair(sent_in(2), sent_in(4));
  const double model = 4 * 262144;
  CHECK((long_run.first - brief.first) / 2 / model == Approx(2 - 1.0 / workers).margin(0.05));
  CHECK((long_run.second - brief.second) / 2 / model < 0.15);
}

TEST_CASE("shares even out the owners' times, and the slowest may own nothing") {
  const auto shares = balanced_shares(std::array{3.0, 2.0, 2.0, 0.5}, 4);
  CHECK(shares[0] == Approx(4.0 / 7));
  CHECK(shares[1] == Approx(3.0 / 14));
  CHECK(shares[3] == 0);
}

TEST_CASE("an owner on a slow link is relieved of its share, and no bit changes") {
  const auto keys = with({"model={kind='synthetic',parameters=2100000}",
                          "data=", "network.timeout=20s", "run.steps=8"},
                         "node=[{name='hub',servers=1},{name='fast',count=5,workers=1},"
                         "{name='slow',workers=1,simulation.bandwidth='100Mbit'}]");
  const auto sent_by_slow = [](const simulated_run& run, size_t step) {
    const double seconds = run.step_seconds.at(step) - run.step_seconds.at(step - 1);
    return seconds * 100e6 / 8 / (4 * 2'100'000); // In models.
  };
  const auto run = simulate(keys);
  CHECK(sent_by_slow(run, 2) > 1.8);
  CHECK(sent_by_slow(run, 7) < 1.4);
  CHECK(run.theta() == simulate(with(keys, "exchange.kind=star")).theta());
}

TEST_CASE("a robust rule on slices gives what it does on whole gradients") {
  const std::string rule =
      GENERATE("median", "trimmed_mean", "meamed", "krum", "multi_krum", "bulyan", "mda", "aksel",
               "monna", "smea", "geometric_median", "caf");
  const std::string pre = GENERATE("[]", "['nnm']", "['arc']");
  auto keys = with(with(three_servers(), "aggregation.rule=" + rule), "aggregation.pre=" + pre);
  keys.emplace_back("run.steps=4");
  CAPTURE(keys);
  const auto run = simulate(keys);
  const auto star = simulate(with(keys, "exchange.kind=star"));
  REQUIRE(run.result.steps == 4);
  // Distances are summed in another order, which matters only where they become weights.
  const double margin = rule == "geometric_median" || rule == "caf" || pre == "['arc']" ? 1e-5 : 0;
  const auto [ours, theirs] = std::pair(run.theta(), star.theta());
  for (size_t index = 0; index < ours.size(); ++index)
    REQUIRE(std::abs(ours[index] - theirs[index]) <= margin);
}

TEST_CASE("servers that share a robust rule outvote a liar") {
  const std::string attack = GENERATE("reverse", "nan", "silent", "random");
  const auto keys = with(three_servers(), "aggregation.quorum=8");
  const auto run = simulate(
      keys, fmt::format("{{ kind = 'attack', attack = '{}', targets = ['worker-2'] }}", attack));
  REQUIRE(run.result.steps == 30);
  const auto calm = simulate(keys).theta();
  const auto struck = run.theta();
  const auto start = simulate(with(keys, "optimizer.lr=1e-12")).theta();
  double off = 0;
  double way = 0;
  for (size_t index = 0; index < calm.size(); ++index) {
    off += std::pow(struck[index] - calm[index], 2);
    way += std::pow(start[index] - calm[index], 2);
  }
  CHECK(off < way / 4);
  if (attack == "nan")
    CHECK(run.result.records.at(2).applied == 0);
}

TEST_CASE("three servers that share a robust rule take a step in under half the time of one") {
  auto keys = with(three_servers(), "model={kind='synthetic',parameters=262144}");
  keys.insert(keys.end(), {"data=", "network.timeout=5s", "compression=", "worker.momentum=0"});
  const auto per_step = [&](const std::string& kind) {
    const auto seconds =
        simulate(with(with(keys, "run.steps=6"), "exchange.kind=" + kind)).step_seconds;
    return seconds.at(5) - seconds.at(4);
  };
  CHECK(per_step("partitioned") < 0.5 * per_step("star"));
}

TEST_CASE("a robust rule on slices outlives any server or worker") {
  random_stream draws(2, "slices");
  const int seeds = seeds_wanted() / 4;
  for (int trial = 0; trial < seeds; ++trial) {
    const auto fault = fmt::format(
        "{{ kind = '{}', targets = ['{}-{}'], at = '{}us', duration = '{}ms' }}",
        draws.below(2) == 0 ? "crash" : "freeze", draws.below(3) == 0 ? "worker" : "server",
        draws.below(3), draws.below(100'000), 1 + draws.below(900));
    CAPTURE(fault);
    const auto run = simulate(with(three_servers(), "aggregation.quorum=8"), fault);
    REQUIRE(run.result.end.reason.empty());
    REQUIRE(run.result.steps == 30);
  }
}

TEST_CASE("under a robust rule, a slow worker's push for a lost round spoils no other") {
  const auto run =
      simulate(with(three_servers(), "aggregation.quorum=8"),
               "{ kind = 'slow', targets = ['worker-0'], factor = 30 },"
               "{ kind = 'crash', targets = ['server-2'], at = '1ms', duration = '9s' }");
  CHECK(run.result.steps == 30);
  CHECK(run.result.records.at(0).applied == 0);
}

TEST_CASE("an open run is partitioned among machines that come and go") {
  const strings keys{
      "node=[{name='hub',servers=1},{name='spot',open=true,count=6,workers=1,"
      "simulation.lifetime='300ms'}]",
      "protocol.global_batch=24", "run.steps=200"};
  const auto run = simulate(keys);
  REQUIRE(run.result.steps == 200);
  CHECK(run.result.records.size() > 20);
  const auto [ours, theirs] =
      std::pair(run.theta(), simulate(with(keys, "exchange.kind=star")).theta());
  for (size_t index = 0; index < ours.size(); ++index)
    REQUIRE(ours[index] == Approx(theirs[index]).margin(1e-5));
}

TEST_CASE("auto is partitioned where the workers have addresses, and nothing stands in the way") {
  const auto is_partitioned = [](const strings& keys) {
    auto all = with(keys, "exchange=");
    all.emplace_back("run.steps=1");
    return simulate(all).run.training.exchange.has_fragments;
  };
  const strings addressed{"node.1.address=localhost:740{index}"};
  CHECK(!is_partitioned({}));
  CHECK(is_partitioned(addressed));
  CHECK(!is_partitioned(with(addressed, "aggregation.byzantine=1")));
  const auto repeated = with(addressed, "node.0.address=localhost:7400");
  CHECK(!is_partitioned(repeated));
  require_mention(message_of<config::error>([&] { simulate(repeated); }), "has another's");
  for (const auto* obstacle : {"protocol.kind=async", "aggregation.rule=centered_clipping",
                               "compression.kind=sign", "aggregation.sample=2"}) {
    CHECK(!is_partitioned(with(addressed, obstacle)));
    require_mention(message_of<config::error>([&] { simulate({obstacle}); }), R"(or use "star")");
  }
}

} // namespace starling::test::exchange_tests
