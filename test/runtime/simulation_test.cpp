#include <starling/actors/faults/tolerance.hpp>
#include <starling/test/support/catch.hpp>
#include <starling/test/support/simulated.hpp>

namespace starling::test::simulation_tests {
namespace {

using strings = std::vector<std::string>;

constexpr auto first_worker = member::worker(0);

/// With nothing else set, a round takes 10 ms, and the run a second.
constexpr auto cluster_file = R"(
  run.steps = 100
  model = { kind = "synthetic", parameters = 1000 }
  protocol.kind = "sync"
  network.timeout = "1s"
  simulation = { jitter = 0, latency = "0s", bandwidth = "1000Tbit" }
  node = [{ name = "hub", servers = 1 }, { name = "edge", count = 4, workers = 1 }]
)";

simulated_run simulate(const strings& assignments) {
  return simulated_run(cluster_file, assignments);
}

bool takes(const strings& assignments, double seconds) {
  const auto run = simulate(assignments);
  UNSCOPED_INFO("it took " << run.seconds << " s");
  return run.violations.empty() && run.result.steps == 100 &&
         is_near(run.seconds, seconds, 0.011, 0.01);
}

std::string fault(const std::string& keys) {
  return "fault=[{" + keys + "}]";
}

} // namespace

TEST_CASE("virtual time follows the machines and their links") {
  CHECK(takes({}, 1));
  CHECK(takes({"simulation.latency=5ms"}, 2));
  CHECK(takes({"node.1.simulation.step_time=30ms"}, 3));
  // A message takes 10 ms, with TCP's headers. The server's four models share its link, and so do
  // the four answers.
  CHECK(takes({"simulation.bandwidth=3.4Mbit"}, 9));
  // With a fast server the workers' links work side by side.
  CHECK(takes({"node.1.simulation.bandwidth=3.4Mbit"}, 3));
}

TEST_CASE("each fault costs the time that it should") {
  CHECK(takes({fault("kind='slow', factor=3, targets=['worker-0']")}, 3));
  CHECK(takes({fault("kind='slow', factor=3, at_step=50")}, 2));
  CHECK(takes({fault("kind='slow', factor=1e5, at='505ms', duration='105ms'")}, 1.1));
  CHECK(takes({fault("kind='bandwidth', rate='1kbit', at='505ms', duration='105ms'")}, 1.1));
  CHECK(takes({fault("kind='delay', delay='5ms'")}, 2));
  CHECK(takes({fault("kind='delay', delay='5ms', targets=['edge-1']")}, 2));
  CHECK(takes({fault("kind='bandwidth', rate='3.25Mbit', targets=['edge']")}, 3));
  CHECK(takes({fault("kind='freeze', at_step=10, duration='500ms', targets=['worker-0']")}, 1.5));
  CHECK(takes({fault("kind='crash', at_step=10, duration='500ms', targets=['worker-0']")}, 1.5));
  CHECK(takes({fault("kind='freeze', at='105ms', duration='30s', targets=['hub']")}, 31));
}

TEST_CASE("a worker that is gone is dropped after the timeout, and one that is busy is not") {
  const std::string kind = GENERATE("crash", "freeze", "partition");
  const auto run = simulate({fault("kind='" + kind + "', at='505ms', targets=['worker-0']")});
  require_near(run.times_of(kind, first_worker), std::array{0.505}, 0.001);
  require_near(run.times_of("lost", first_worker), std::array{1.55}, 0.06);
  CHECK(run.result.steps == 100);
  CHECK(run.result.states.at(0) == presence::lost);
  CHECK(simulate({fault("kind='slow', factor=1000, at_step=98")})
            .times_of("lost", first_worker)
            .empty());
}

TEST_CASE("a synchronous run ends with the same model, whatever befalls it within the timeout") {
  const strings stateful{"optimizer.kind=adamw", "worker.momentum=0.9", "run.checkpoint_every=8",
                         "simulation.serialize=true"};
  auto faulty = stateful;
  faulty.push_back(GENERATE(
      std::string("fault=[{kind='drop', probability=0.1}, {kind='duplicate', probability=0.1}]"),
      fault("kind='crash', at_step=30, duration='300ms', targets=['worker-1']"),
      fault("kind='crash', at_step=30, duration='20s', targets=['server-0']"),
      fault("kind='crash', at_step=3, duration='1ms', targets=['server-0']"),
      fault("kind='crash', at='333ms', duration='2s'"),
      fault("kind='partition', at_step=30, duration='500ms', targets=['hub', 'edge-0']")));
  const auto calm = simulate(stateful);
  const auto run = simulate(faulty);
  CHECK(run.violations.empty());
  CHECK(run.seconds > calm.seconds + 0.01);
  CHECK(run.theta() == calm.theta());
}

TEST_CASE("a seed replays its run, and another differs") {
  strings assignments{"protocol.kind=async", "simulation.jitter=0.5",
                      fault("kind='drop', probability=0.2")};
  const auto run = simulate(assignments);
  CHECK(simulate(assignments).trace == run.trace);
  assignments.emplace_back("simulation.serialize=true");
  CHECK(simulate(assignments).theta() == run.theta());
  assignments.emplace_back("run.seed=2");
  CHECK(simulate(assignments).trace != run.trace);
}

TEST_CASE("a worker that cannot keep up makes no queue grow") {
  const auto run = simulate({"aggregation.quorum=3", "run.steps=1000", "node.1.count=3",
                             "node.2={name='far', workers=1, simulation.bandwidth='10kbit'}"});
  CHECK(run.violations.empty());
  CHECK(run.result.steps == 1000);
}

TEST_CASE("losses on different links do not add up") {
  const auto run =
      simulate({"fault=[{kind='drop', probability=0.2, targets=['worker-0']}, {kind='drop', "
                "probability=0.2, targets=['worker-1']}]"});
  CHECK(!why_not_tolerated(run.run.faults, run.run.cluster, run.run.training.aggregation));
  CHECK(run.result.steps == 100);
}

TEST_CASE("a plan that the cluster cannot survive is warned of, and the run fails by name") {
  const auto [keys, warning, error] = GENERATE(table<std::string, std::string, std::string>({
      {"kind='crash', at_step=5, targets=['hub']", "only server", "gone for good"},
      {"kind='crash', at_step=5, targets=['edge']", "1 to go on", "worker-2 and worker-3"},
      {"kind='freeze', targets=['edge-2']", "4 to start", "waited 5min for worker-2"},
      {"kind='partition', at='1ms', duration='1h', targets=['hub']", "join_timeout", "waited"},
      {"kind='drop', probability=1", "only server", "waited"},
  }));
  const auto run = simulate({fault(keys)});
  require_mention(
      why_not_tolerated(run.run.faults, run.run.cluster, run.run.training.aggregation).value_or(""),
      warning);
  require_mention(run.result.end.reason, error);
}

TEST_CASE("a slowed step that outlasts the limit of a robust run is warned of") {
  const auto run = simulate({"aggregation={rule='median', byzantine=1}", "network.join_timeout=20s",
                             fault("kind='slow', factor=5000")});
  require_mention(
      why_not_tolerated(run.run.faults, run.run.cluster, run.run.training.aggregation).value_or(""),
      "a slowed step");
  require_mention(run.result.end.reason, "if they are only slow");
}

} // namespace starling::test::simulation_tests
