// Whole runs of a real server and real workers, in virtual time.

#include <nlohmann/json.hpp>

#include <starling/test/support/catch.hpp>
#include <starling/test/support/regression.hpp>
#include <starling/testing.hpp>

namespace starling::test::training_tests {
namespace {

using floats = std::vector<float>;
using strings = std::vector<std::string>;

constexpr auto ten_workers = R"(
  simulation = {step_time = "10ms", jitter = 0.9}
  node = [{name = "hub", servers = 1}, {name = "trainer", count = 10, workers = 1}]
)";

struct trained {
  floats parameters;
  nlohmann::json summary;
};

/// Each message is lost, and repeated, with the probability `unreliability`, and delayed at random.
trained train(const regression& problem, const strings& assignments, double unreliability,
              uint64_t seed = 1) {
  testing::cluster run(
      ten_workers, floats(problem.rows[0].size()),
      [&](const auto& work) {
        return problem.gradient(work.parameters, work.batch + work.rank, 8);
      },
      assignments);
  for (random_stream draws(seed, "network"); unreliability > 0 && run.next();) {
    const double fate = draws.uniform();
    if (fate < unreliability)
      run.drop();
    else if (fate < 2 * unreliability)
      run.repeat();
    else if (fate < 3 * unreliability)
      run.delay(std::chrono::microseconds(draws.below(1000)));
    else
      run.deliver();
  }
  REQUIRE(run.finish().status == "finished");
  return {run.parameters(), nlohmann::json::parse(run.summary())};
}

double relative_error(const trained& result, const floats& expected) {
  double error = 0;
  double size = 0;
  for (size_t i = 0; const float value : result.parameters) {
    error += std::pow(value - expected[i], 2);
    size += std::pow(expected[i++], 2);
  }
  return std::sqrt(error / size);
}

} // namespace

TEST_CASE("each rule reaches the minimum-norm solution") {
  // Three times the pushes that each rule needs on a round-robin schedule.
  strings assignments =
      GENERATE(strings{"staleness.rule=none", "run.steps=6300"},
               strings{"staleness.rule=bounded", "staleness.limit=12", "run.steps=6300"},
               strings{"staleness.rule=dasgd", "run.steps=6300"},
               strings{"staleness.rule=dasgd", "staleness.carry=false", "run.steps=12300"},
               strings{"staleness.rule=asap", "optimizer.lr=0.00058", "run.steps=12300"},
               strings{"staleness.rule=sa_asgd", "run.steps=52500"},
               strings{"staleness.softsync=2", "optimizer.momentum=0.5", "run.steps=6300"},
               strings{"protocol.kind=sync", "aggregation.quorum=8", "run.steps=6300"});
  INFO(assignments[0]);
  assignments.insert(assignments.begin(), "optimizer.lr=0.00116"); // 1.9/σ_max(X)².
  const auto problem = regression::random(80, 200);
  const auto result = train(problem, assignments, 0);
  CHECK(relative_error(result, problem.nearest_solution(floats(201))) < 1e-3);
  CHECK(result.summary["staleness"]["max"].get<int>() > 0);
}

TEST_CASE("loss, repeats and reordering do not change a synchronous run") {
  const auto problem = regression::random(80, 20);
  const strings assignments{"protocol.kind=sync", "run.steps=60", "worker.momentum=0.5"};
  const auto clean = train(problem, assignments, 0);
  const auto flaky = train(problem, assignments, 0.2, GENERATE(1, 2, 3));
  CHECK(flaky.parameters == clean.parameters);
  CHECK(flaky.summary["rejected"]["duplicate"].get<int>() > 0);
  CHECK(flaky.summary["bytes_up"].get<int>() > clean.summary["bytes_up"].get<int>());
}

TEST_CASE("loss, repeats and reordering do not keep an asynchronous run from its solution") {
  const auto problem = regression::random(80, 200);
  const auto result =
      train(problem, {"staleness.rule=dasgd", "optimizer.lr=0.00116", "run.steps=6300"}, 0.2);
  CHECK(relative_error(result, problem.nearest_solution(floats(201))) < 1e-3);
}

} // namespace starling::test::training_tests
