#include <algorithm>

#include <fmt/format.h>

#include <starling/actors/protocol/former_members.hpp>
#include <starling/test/support/simulated.hpp>

namespace starling::test::open_runs_tests {
namespace {

using strings = std::vector<std::string>;

/// 80 examples, in 20 batches.
constexpr auto cluster_file = R"(
  run.steps = 200
  model.kind = "linear"
  data = { kind = "regression", batch = 4 }
  optimizer = { lr = 0.002, momentum = 0.5 }
  network.timeout = "200ms"
  node = [{ name = "hub", servers = 1 }, { name = "spot", count = 4, workers = 1, open = true }]
)";

constexpr auto peers_file = R"(
  run.steps = 600
  model.kind = "linear"
  data = { kind = "regression", batch = 4 }
  optimizer.lr = 0.002
  network.timeout = "200ms"
  node = [{ name = "host", peers = 1, address = "localhost:7400" },
          { name = "spot", count = 7, peers = 1, open = true }]
)";

constexpr auto churning = "node.1.simulation.lifetime=1s";

simulated_run simulate(strings assignments, const std::string& faults = "") {
  return simulate_soundly(cluster_file, faults, std::move(assignments));
}

double distance(const floats& one, const floats& other) {
  double most = 0;
  for (size_t index = 0; index < one.size(); ++index)
    most = std::max<double>(most, std::abs(one[index] - other.at(index)));
  return most;
}

/// Of 256 machines that last 2.5 s each.
simulated_run with_many_joins(int steps, int seed = 1) {
  return simulate({"model={kind='synthetic',parameters=8}", "data=", "network.timeout=1s",
                   "node.1.count=256", "node.1.simulation={lifetime='2500ms',step_time='100ms'}",
                   "run.checkpoint_every=5", fmt::format("run.steps={}", steps),
                   fmt::format("run.seed={}", seed)});
}

/// A few partitions, each of a random set of the listed members.
std::string random_partitions(random_stream& draws, const strings& members) {
  strings faults;
  for (int at = 100, times = 1 + draws.below(3); times > 0; --times, at += draws.below(600)) {
    strings side{members[draws.below(2)]};
    std::copy_if(members.begin() + 2, members.end(), std::back_inserter(side),
                 [&](const auto&) { return draws.below(2) == 0; });
    faults.push_back(
        fmt::format("{{ kind = 'partition', targets = ['{}'], at = '{}ms', duration = '{}ms' }}",
                    fmt::join(side, "', '"), at, 1 + draws.below(700)));
  }
  return fmt::to_string(fmt::join(faults, ", "));
}

} // namespace

TEST_CASE("with a global batch, the model is that of one worker, whoever comes and goes") {
  const auto one = simulate({"node.1.count=1", "node.1.open=", "data.batch=20"});
  const auto fleet = GENERATE(strings{"node.1.count=1"}, strings{"node.1.count=3"},
                              strings{"node.1.count=9"}, strings{"node.1.open="}, strings{churning},
                              strings{churning, "node.0.count=2", "simulation.serialize=true"});
  auto keys = fleet;
  keys.emplace_back("protocol.global_batch=20");
  const auto run = simulate(
      keys, fleet.size() == 3 ? "{ kind = 'crash', targets = ['server-0'], at_step = 50 }" : "");
  CAPTURE(fleet, run.result.end.reason);
  CHECK((run.joins > 10) == (fleet.front() == churning));
  CHECK(run.result.examples == 200 * 20);
  CHECK(distance(run.theta(), one.theta()) < 1e-5);
}

TEST_CASE("an open run's epochs and schedule follow whoever is there") {
  const int workers = GENERATE(1, 2, 5);
  const std::string protocol = GENERATE("sync", "async");
  const auto run = simulate({"run.epochs=10", "optimizer.schedule=linear", churning,
                             "protocol.kind=" + protocol, fmt::format("node.1.count={}", workers)});
  CAPTURE(workers, protocol);
  CHECK(run.result.end.status == run_status::finished);
  CHECK(run.result.examples >= 800);
  CHECK(run.result.examples < 800 + 4 * workers);
  for (int64_t before = 0; const auto& step : run.steps) {
    REQUIRE(step.lr.value() == Approx(0.002 * (1 - static_cast<double>(before) / 800)));
    before = step.examples;
  }
}

TEST_CASE("a robust rule holds in an open run") {
  const std::string attack = "{ kind = 'attack', attack = 'sign_flip', targets = ['spot-0'] }";
  const auto run = simulate({"node.1.count=6", "aggregation.byzantine=1"}, attack);
  CHECK(run.result.end.status == run_status::finished);
  CHECK(run.steps.back().loss < run.steps.front().loss / 20);
  const auto churned = simulate({"node.1.count=6", "aggregation.byzantine=1", churning});
  CHECK(churned.result.steps == 200);
  CHECK(churned.joins > 5);
}

TEST_CASE("10,000 joins around 256 live workers replay from a seed, and leave nothing behind") {
  const auto run = with_many_joins(520);
  CHECK(run.joins >= 10'000);
  CHECK(run.result.steps == 520);
  // Those who are there, those who are not yet known to be gone, and the last few who have gone.
  const size_t bound = 256 + 2 * 150 + former_members::kept_max;
  CHECK(run.result.records.size() < bound);
  const auto brief = with_many_joins(10);
  CHECK(run.checkpoint_tensors < brief.checkpoint_tensors * 5 / 4);
  CHECK(run.result.total().applied == run.result.examples);
  CHECK(with_many_joins(10).trace == brief.trace);
  CHECK(with_many_joins(10, 2).trace != brief.trace);
}

TEST_CASE("whatever the partitions, primaries take turns, and no name is given twice") {
  const strings members{"hub-0", "hub-1", "edge-0", "edge-1", "edge-2"};
  const std::string nodes =
      "node=[{name='hub',servers=1,count=2},{name='edge',workers=1,count=3},"
      "{name='spot',workers=1,count=2,open=true,simulation.lifetime='200ms'}]";
  int takeovers = 0;
  for (uint64_t seed = 0; seed < 300; ++seed) {
    random_stream draws(seed, "open partitions");
    const auto faults = random_partitions(draws, members);
    CAPTURE(seed, faults);
    // The simulator would fail if a newcomer had the rank of a live one.
    const auto run =
        simulate({nodes, "model={kind='synthetic',parameters=8}", "data=", "run.steps=60",
                  draws.below(2) == 0 ? "protocol.kind=sync" : "protocol.kind=async",
                  "simulation.step_time=50ms", fmt::format("run.seed={}", seed)},
                 faults);
    REQUIRE(run.result.steps == 60);
    int turns = 0;
    for (size_t next = 1; next < run.steps.size(); ++next)
      turns += run.steps[next].rank != run.steps[next - 1].rank ? 1 : 0;
    const auto elected = std::ranges::count(run.events, event_kind::took_over,
                                            [](const auto& item) { return item.second.kind; });
    REQUIRE(turns <= elected);
    takeovers += turns > 0 ? 1 : 0;
  }
  CHECK(takeovers > 30);
}

TEST_CASE("open peers train one model while they come and go") {
  const auto calm = simulate_soundly(peers_file, "", {});
  const auto run = simulate_soundly(peers_file, "", {"node.1.simulation.lifetime=2s"});
  CHECK(run.joins > 10);
  CHECK(run.result.end.status == run_status::finished);
  CHECK(run.result.merged.value().peers >= 6);
  CHECK(calm.result.merged.value().peers == 8);
  for (const auto* next : {&calm, &run})
    CHECK(next->result.merged.value().loss < next->steps.front().loss / 100);
  CHECK(simulate_soundly(peers_file, "", {"node.1.simulation.lifetime=2s"}).trace == run.trace);
}

TEST_CASE("a simulated relay carries the traffic of the peers that have no address") {
  const strings fixed{"node.1.open=", "gossip.algorithm=sgp", "run.steps=50",
                      "node.0.simulation.latency=20ms", "network.timeout=2s"};
  auto direct = fixed;
  direct.emplace_back("node.1.address=localhost:740{index}");
  const auto relayed = simulate_soundly(peers_file, "", fixed);
  const auto plain = simulate_soundly(peers_file, "", direct);
  CHECK(relayed.theta() == plain.theta());
  CHECK(relayed.seconds > 1.5 * plain.seconds);
}

} // namespace starling::test::open_runs_tests
