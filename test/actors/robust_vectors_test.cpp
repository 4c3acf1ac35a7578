#include <starling/actors/algorithms/codecs/gradient_filter.hpp>
#include <starling/test/support/catch.hpp>
#include <starling/test/support/robust.hpp>
#include <starling/test/support/vectors.hpp>

namespace starling::test::robust_vectors_tests {
namespace {

using nlohmann::json;
using strings = std::vector<std::string>;

/// The draws that a case supplies. Asking for any other fails the test.
class given_draws : public random_draws {
public:
  explicit given_draws(const json& input) : random_draws({0, "unused"}), input_(&input) {}

  std::vector<int> permutation(int) override { return input_->at("permutation"); }
  tensor uniform(size_t) override { return tensor::of(floats_of(input_->at("uniform"))); }
  tensor normal(size_t) override { return tensor::of(floats_of(input_->at("normal"))); }

private:
  const json* input_;
};

std::vector<tensor> rows_in(const json& lists) {
  std::vector<tensor> rows;
  for (const auto& list : lists)
    rows.push_back(tensor::of(floats_of(list)));
  return rows;
}

/// Adds the parameters that are keys of the cluster file too.
void add_keys(strings& keys, const std::string& stage, const json& params) {
  // The vectors' sources have fixed radii by default.
  for (const auto& [name, radius] : {std::pair{"centered_clipping", "tau=100"},
                                     {"geometric_median", "nu=0.1"},
                                     {"clipping", "max_norm=2"}})
    if (stage == name)
      keys.emplace_back(radius);
  for (const auto& [key, value] : params.items())
    if (key != "f" && key != "name" && key != "pre" && key != "rule")
      keys.push_back(key + "=" + value.dump());
}

strings keys_of(const std::string& key, const std::string& name, const json& params) {
  strings keys{key + "=" + (key == "pre" ? json::array({name}).dump() : name)};
  add_keys(keys, name, params);
  return keys;
}

aggregator pipeline_of(const json& params) {
  auto keys = keys_of("rule", params["rule"]["name"], params["rule"]);
  auto names = json::array();
  for (const auto& step : params["pre"]) {
    names.push_back(step["name"]);
    add_keys(keys, step["name"], step);
  }
  keys.push_back("pre=" + names.dump());
  return aggregator_with(keys);
}

void require_vector(const json& item, const std::optional<tensor>& result, const json& list) {
  const auto actual = fetched(result);
  const auto expected = floats_of(list);
  REQUIRE(actual.size() == expected.size());
  for (size_t i = 0; i < actual.size(); ++i) {
    INFO("at " << i << ": " << actual[i] << " for " << expected[i]);
    if (std::isnan(expected[i]))
      REQUIRE(std::isnan(actual[i]));
    else if (std::isinf(expected[i]))
      REQUIRE(actual[i] == expected[i]);
    else
      REQUIRE(is_near(actual[i], expected[i], item["atol"], item["rtol"]));
  }
}

void check_aggregator(const json& item, aggregator aggregate) {
  const auto& input = item["input"];
  auto rows = rows_in(input["vectors"]);
  const int faulty = item["params"]["f"];
  const std::string error = item["expected"].value("error", "");
  REQUIRE(aggregate.objection(static_cast<int>(rows.size()), faulty).has_value() ==
          (error == "precondition"));
  if (error == "precondition")
    return;
  if (input.contains("center")) {
    saved_state state;
    state.share("aggregator.center", tensor::of(floats_of(input["center"])));
    aggregate.restore(state, rows[0]);
  }
  if (!aggregate.is_plain_mean())
    std::ranges::transform(rows, rows.begin(), [](tensor row) { return screened(std::move(row)); });
  given_draws draws(input);
  const auto result = aggregate(
      {.rows = rows, .faulty = faulty, .trusted_row = aggregate.pivot().value_or(0)}, draws);
  if (error == "non_finite")
    CHECK(!result);
  else
    require_vector(item, result, item["expected"].at("vector"));
}

void check_pre_aggregator(const json& item) {
  const auto keys = keys_of("pre", item["op"], item["params"]);
  const auto step = pre_aggregator_with(keys);
  given_draws draws(item["input"]);
  const auto rows = step->apply(kernels::row_set(rows_in(item["input"]["vectors"])),
                                {.faulty = item["params"]["f"], .draws = &draws});
  const auto& expected = item["expected"]["vectors"];
  REQUIRE(rows.count() == std::ssize(expected));
  for (int row = 0; row < rows.count(); ++row)
    require_vector(item, sum_of(rows, {{.row = row, .factor = 1}}), expected[row]);
}

void check_worker_momentum(const json& item) {
  const double beta = item["params"]["beta"];
  carry state;
  for (size_t round = 0; const auto& gradient : rows_in(item["input"]["gradients"])) {
    const gradient_filter filter({.momentum = beta, .dampening = beta}, {}, gradient.size());
    const auto [payload, after] = filter.apply(std::exchange(state, {}), {gradient});
    state = after;
    require_vector(item, payload, item["expected"]["vectors"].at(round++));
  }
}

void check_label_flip(const json& item) {
  std::vector<int64_t> labels = item["input"]["labels"];
  for (auto& label : labels)
    label = flipped_label(label, item["params"]["classes"]);
  CHECK(json(labels) == item["expected"]["labels"]);
}

/// The tau that an `opt_` attack chose, from the line on which the plain attack's vectors lie.
double tau_of(const std::string& op, const attack::input& given, const tensor& forged) {
  const auto plain = "attack=" + op.substr(std::string_view("opt_").size());
  const auto at_zero = attack_with({plain, "tau=0"}).forge(given);
  const auto at_one = attack_with({plain, "tau=1"}).forge(given);
  double along = 0;
  double squared_length = 0;
  for (size_t i = 0; i < forged.size(); ++i) {
    const double step = at_one.data()[i] - at_zero.data()[i];
    along += (forged.data()[i] - at_zero.data()[i]) * step;
    squared_length += step * step;
  }
  return along / squared_length;
}

void check_attack(const json& item) {
  const auto& params = item["params"];
  const auto& input = item["input"];
  const auto honest = rows_in(input.value("honest", json::array()));
  const auto server_rule = params.contains("rule") ? pipeline_of(params) : aggregator();
  const attack::input given{
      .own = input.contains("own") ? tensor::of(floats_of(input["own"])) : honest.at(0),
      .honest = honest,
      .server_rule = &server_rule,
      .faulty = params.value("f", 0),
      .copies = params.value("f", 0)};
  given_draws draws(input);
  const auto forged = attack_with(keys_of("attack", item["op"], params)).forge(given, draws);
  require_vector(item, forged, item["expected"]["vector"]);
  if (item["expected"].contains("tau"))
    CHECK(is_near(tau_of(item["op"], given, forged), item["expected"]["tau"], item["atol"],
                  item["rtol"]));
}

} // namespace

// In both, an unknown op is left to the reader of names, which throws.

TEST_CASE("the aggregators reproduce the reference vectors", "[vectors]") {
  for (const auto& item : load_cases("aggregators.json")) {
    DYNAMIC_SECTION(item["name"].get<std::string>()) {
      const std::string op = item["op"];
      if (op == "worker_momentum")
        check_worker_momentum(item);
      else if (op == "pipeline")
        check_aggregator(item, pipeline_of(item["params"]));
      else if (std::ranges::count(robust::pre_aggregator_names(), op) > 0)
        check_pre_aggregator(item);
      else
        check_aggregator(item, aggregator_with(keys_of("rule", op, item["params"])));
    }
  }
}

TEST_CASE("the attacks reproduce the reference vectors", "[vectors]") {
  for (const auto& item : load_cases("attacks.json")) {
    DYNAMIC_SECTION(item["name"].get<std::string>()) {
      if (item["op"] == "label_flip")
        check_label_flip(item);
      else
        check_attack(item);
    }
  }
}

} // namespace starling::test::robust_vectors_tests
