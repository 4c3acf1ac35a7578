#include <fmt/format.h>

#include <starling/test/support/catch.hpp>
#include <starling/test/support/fixture.hpp>
#include <starling/test/support/regression.hpp>
#include <starling/test/support/vectors.hpp>

namespace starling::test::vectors_tests {
namespace {

using nlohmann::json;

/// A case's parameters under their names in the cluster file.
settings settings_of(const std::string& rule, const json& params) {
  std::vector<std::string> assignments{rule == "sync" ? "protocol.kind=sync"
                                                      : "staleness.rule=" + rule};
  if (rule != "sync") // The vectors have the paper's momentum.
    assignments.emplace_back("staleness.compensate_momentum=false");
  const auto carry_over = [&](const char* name, const char* key) {
    if (params.contains(name))
      assignments.push_back(fmt::format("{}={}", key, params[name].dump()));
  };
  carry_over("lr", "optimizer.lr");
  carry_over("quorum", "aggregation.quorum");
  carry_over("amplitude", "staleness.amplitude");
  carry_over("cdf", "staleness.cdf");
  carry_over("carry", "staleness.carry");
  if (rule != "dasgd")
    carry_over("staleness", rule == "sa_asgd" ? "staleness.softsync" : "staleness.limit");
  const auto optimizer = params.value("optimizer", json::object());
  for (const auto& [key, value] : optimizer.items())
    assignments.push_back(fmt::format("optimizer.{}={}", key, value.dump()));
  int workers = params["workers"];
  if (rule == "dasgd" || rule == "sa_asgd")
    workers = std::max(workers, 16); // Room for those who join later.
  return settings(workers, assignments);
}

void require_theta(const json& item, const tensor& actual, const json& expected) {
  require_near(actual.values(), floats_of(expected), item["atol"], item["rtol"]);
}

void require_statistics(const staleness_statistics& samples, int64_t bound, const json& expected) {
  const auto actual = samples.summarise(bound).value_or(staleness_summary{});
  CHECK(actual.count == expected["count"]);
  require_near(std::array{actual.mean, actual.deviation, actual.median, actual.p90, actual.p99,
                          actual.pct_over_bound.value_or(-1)},
               std::array<double, 6>{expected["mean"], expected["std"], expected["median"],
                                     expected["p90"], expected["p99"], expected["pct_over_bound"]});
}

void check_statistics(const json& item, const pipeline& server) {
  const auto& expected = item["expected"];
  const int64_t bound = item["params"]["staleness"];
  staleness_statistics combined;
  for (const auto& [rank, record] : server.records()) {
    const auto name = std::to_string(rank);
    const auto& per_worker = expected["stats"]["per_worker"];
    REQUIRE(record.staleness.summarise(bound).has_value() == per_worker.contains(name));
    if (per_worker.contains(name))
      require_statistics(record.staleness, bound, per_worker[name]);
    combined.merge(record.staleness);
  }
  require_statistics(combined, bound, expected["stats"]["combined"]);
  if (expected.contains("histogram"))
    CHECK(json(combined.histogram(bound)) == expected["histogram"]);
}

void check_trace(const json& item) {
  pipeline server(settings_of(item["op"], item["params"]).training,
                  {tensor_of(floats_of(item["input"]["theta"]))});
  int live = item["params"]["workers"];
  for (size_t index = 0; const auto& given : item["input"]["pushes"]) {
    INFO("push " << index);
    const auto& expected = item["expected"]["steps"][index++];
    live = given.value("workers", live);
    const auto result = server.judge({.head = {.from = member::worker(given["worker"])},
                                      .seq = given.value("seq", static_cast<int64_t>(index)),
                                      .version = given["version"],
                                      .gradient = tensor_of(floats_of(given["gradient"]))},
                                     live);
    server.advance(live);
    const bool is_named = result == outcome::accepted || result == outcome::duplicate;
    CHECK((is_named ? name_of(result) : "rejected") == expected["status"].get<std::string>());
    CHECK(server.version() == expected["version"]);
    require_theta(item, server.model().parameters, expected["theta"]);
  }
  if (item["expected"].contains("stats"))
    check_statistics(item, server);
}

void check_optimizer(const json& item) {
  auto keys = item["params"];
  keys["kind"] = item["op"];
  const auto table = settings_of("none", {{"workers", 1}, {"optimizer", keys}}).training.optimizer;
  const auto rule = make_optimizer(table);
  const auto& input = item["input"];
  auto theta = tensor_of(floats_of(input["theta"]));
  const std::array segments{
      kernels::segment{.size = theta.size(), .weight_decay = keys["weight_decay"]}};
  for (size_t step = 0; step < input["gradients"].size(); ++step) {
    const double lr = input.contains("lrs") ? input["lrs"][step].get<double>() : table.lr;
    theta = rule->step({theta, tensor_of(floats_of(input["gradients"][step])), segments, lr})
                .value_or(tensor{});
    require_theta(item, theta, item["expected"]["thetas"][step]);
  }
}

void check_minimum_norm(const json& item) {
  const auto& params = item["params"];
  regression problem;
  for (const auto& row : item["input"]["x"])
    problem.rows.emplace_back(row.get<std::vector<double>>()).push_back(1);
  item["input"]["y"].get_to(problem.targets);
  const auto start = floats_of(item["input"]["theta"]);
  pipeline server(settings_of(params["rule"], params).training, {tensor_of(start)});
  const int workers = params["workers"];
  std::vector pulled(workers, std::pair{int64_t{0}, server.model().parameters});
  for (int64_t t = 0; t < params["pushes"]; ++t) {
    const auto rank = static_cast<int>(t % workers);
    auto& [version, theta] = pulled[rank];
    server.judge(
        {.head = {.from = member::worker(rank)},
         .seq = t + 1,
         .version = version,
         .gradient = tensor::of(problem.gradient(theta.values(), t, params["batch_size"]))},
        workers);
    server.advance(workers);
    pulled[rank] = {server.version(), server.model().parameters};
  }
  CHECK(server.version() == item["expected"]["version"]);
  require_theta(item, server.model().parameters, item["expected"]["theta"]);
  require_theta(item, tensor_of(problem.nearest_solution(start)), item["expected"]["theta_star"]);
}

} // namespace

TEST_CASE("the rules and optimizers reproduce the reference vectors", "[vectors]") {
  for (const auto& item : load_cases("staleness.json")) {
    DYNAMIC_SECTION(item["name"].get<std::string>()) {
      if (item["op"] == "sgd" || item["op"] == "adamw")
        check_optimizer(item);
      else if (item["op"] == "min_norm")
        check_minimum_norm(item);
      else
        check_trace(item);
    }
  }
}

} // namespace starling::test::vectors_tests
