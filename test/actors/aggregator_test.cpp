#include <limits>

#include <starling/kernels/vector_math.hpp>
#include <starling/test/support/catch.hpp>
#include <starling/test/support/robust.hpp>

namespace starling::test::aggregator_tests {
namespace {

using strings = std::vector<std::string>;

constexpr float largest = std::numeric_limits<float>::max();
constexpr uint64_t seeds = 5;

/// Every rule alone, and after each pre-aggregator that it allows.
std::vector<aggregator> all_chains() {
  std::vector<aggregator> chains;
  for (const auto& name : robust::rule_names()) {
    const auto rule = "rule=" + name;
    const auto alone = aggregator_with({rule});
    chains.push_back(alone);
    for (const auto* pre : {"pre=['nnm']", "pre=['clipping']", "pre=['arc', 'nnm']"})
      chains.push_back(aggregator_with({rule, pre}));
    if (!alone.pivot())
      chains.push_back(aggregator_with({rule, "pre=['bucketing']", "bucket_size=2"}));
  }
  return chains;
}

floats result_of(const std::string& rule, const std::vector<tensor>& rows, int faulty) {
  return fetched(aggregator_with({"rule=" + rule})({.rows = rows, .faulty = faulty}));
}

/// The rules that do not depend on where the origin is.
strings rules_that_shift() {
  auto names = robust::rule_names();
  std::erase(names, "geometric_median");
  std::erase(names, "centered_clipping");
  return names;
}

tensor shifted(const tensor& row, float shift) {
  auto values = fetched(row);
  for (float& value : values)
    value += shift;
  return tensor::of(values);
}

/// Replaces the last rows by ones with values of up to `size`, half of them that large.
void corrupt(std::vector<tensor>& rows, int count, float size, uint64_t seed) {
  random_stream draws(seed, "corrupt");
  for (auto& row : std::span(rows).last(count)) {
    floats values(row.size());
    for (float& value : values)
      value = size * static_cast<float>(std::clamp(draws.uniform(-2, 2), -1.0, 1.0));
    row = tensor::of(values);
  }
}

std::string complaint_about(const strings& keys) {
  return message_of<config::error>([&] { aggregator_with(keys); });
}

} // namespace

TEST_CASE("without ties, the order of the rows does not matter") {
  for (uint64_t seed = 0; seed < seeds; ++seed) {
    auto rows = random_rows(12, 21, seed);
    corrupt(rows, 2, 10, seed); // Without outliers, mda's subsets often tie.
    const std::vector reversed(rows.rbegin(), rows.rend());
    for (const auto& name : robust::rule_names()) {
      INFO(name << " with seed " << seed);
      auto forwards = aggregator_with({"rule=" + name});
      auto backwards = forwards;
      require_near(fetched(backwards({.rows = reversed, .faulty = 2, .trusted_row = 11})),
                   fetched(forwards({.rows = rows, .faulty = 2})));
    }
  }
}

TEST_CASE("identical rows give that row") {
  const floats row{0.1F, -7, 1e-42F, largest, -largest};
  for (const auto& name : rules_that_shift()) {
    INFO(name);
    CHECK(result_of(name, std::vector(11, tensor::of(row)), 2) == row);
  }
}

TEST_CASE("shifting all rows shifts the result") {
  for (uint64_t seed = 0; seed < seeds; ++seed) {
    const auto rows = random_rows(11, 21, seed);
    auto moved = rows;
    for (auto& row : moved)
      row = shifted(row, 3);
    for (const auto& name : rules_that_shift()) {
      INFO(name << " with seed " << seed);
      require_near(result_of(name, moved, 2),
                   fetched(shifted(tensor::of(result_of(name, rows, 2)), 3)), 1e-5);
    }
  }
}

TEST_CASE("median and trimmed_mean stay within the honest range") {
  for (const float size : {3.0F, 1e6F, largest}) {
    for (int count = 7; count <= 10; ++count) {
      auto rows = random_rows(count, 200, count);
      corrupt(rows, 3, size, count);
      const kernels::row_set honest({rows.begin(), rows.end() - 3});
      const auto lows = fetched(mean_of_ranks(honest, {0, 0}));
      const auto highs = fetched(mean_of_ranks(honest, {count - 4, count - 4}));
      for (const auto* name : {"median", "trimmed_mean"})
        for (size_t i = 0; const float value : result_of(name, rows, 3)) {
          REQUIRE(value == std::clamp(value, lows[i], highs[i]));
          ++i;
        }
    }
  }
}

TEST_CASE("f huge rows neither overflow a chain nor drag a robust one far") {
  for (const auto& chain : all_chains()) {
    for (uint64_t seed = 0; seed < seeds; ++seed) {
      INFO(chain.name() << " with seed " << seed);
      auto rows = random_rows(std::max(9, chain.rows_needed(2)), 16, seed);
      corrupt(rows, 2, largest, seed);
      if (seed == 0)
        rows.back() = rows[rows.size() - 2];
      const std::vector<double> weights(rows.size(), 1.5);
      auto fresh = chain;
      const auto result = fresh({.rows = rows, .weights = weights, .faulty = 2, .seed = seed});
      REQUIRE(fetched(result).size() == 16);
      REQUIRE(kernels::all_finite(result.value()));
      const bool is_mean = chain.name() == "mean" || chain.name().ends_with("+ mean");
      CHECK((is_mean || kernels::norm(result.value()) < 50));
    }
  }
}

TEST_CASE("without faulty rows, the rules that drop f of them give the mean") {
  const auto rows = random_rows(6, 21, 1);
  for (const auto* name : {"trimmed_mean", "meamed", "mda", "monna", "caf", "smea"}) {
    INFO(name);
    require_near(result_of(name, rows, 0), result_of("mean", rows, 0));
  }
}

TEST_CASE("krum gives one of its rows") {
  for (uint64_t seed = 0; seed < seeds; ++seed) {
    const auto rows = random_rows(9, 21, seed);
    CHECK(std::ranges::count(rows, result_of("krum", rows, 3), fetched) == 1);
  }
}

TEST_CASE("clipping and arc never raise a norm") {
  for (const std::string name : {"clipping", "arc"}) {
    const auto step = pre_aggregator_with({"pre=['" + name + "']"});
    for (uint64_t seed = 0; seed < seeds; ++seed) {
      auto given = random_rows(9, 4, seed);
      corrupt(given, 2, largest, seed);
      const kernels::row_set rows(given);
      const auto before = squared_distances_to(rows, kernels::mix{});
      const auto after = squared_distances_to(step->apply(rows, {.faulty = 2}), kernels::mix{});
      CHECK(std::ranges::equal(after, before, std::less_equal{}));
      CHECK(std::ranges::max(after) < 100);
    }
  }
}

TEST_CASE("at its default keys, every chain scales with its rows, however small or large") {
  const float factor = GENERATE(0x1p-20F, 0x1p20F);
  for (auto& chain : all_chains()) {
    INFO(chain.name() << " by " << factor);
    auto rows = random_rows(std::max(11, chain.rows_needed(2)), 21, 1);
    rows[4] = kernels::scaled(50, rows[4]);
    auto fresh = chain;
    const auto expected = fetched(chain({.rows = rows, .faulty = 2}));
    for (auto& row : rows)
      row = kernels::scaled(factor, row);
    const auto scaled = fresh({.rows = rows, .faulty = 2}).value_or(tensor());
    require_near(fetched(kernels::scaled(1 / factor, scaled)), expected);
  }
}

TEST_CASE("an adaptive radius is the median length") {
  const auto rows = rows_of({{1}, {2}, {3}, {-5}, {1000}});
  for (const auto* keys : {"rule=centered_clipping", "pre=['clipping']"})
    require_near(fetched(aggregator_with({keys})({.rows = rows, .faulty = 1})), floats{1.2F});
}

TEST_CASE("every chain works on the fewest rows that it allows, however many are screened") {
  auto chains = all_chains();
  chains.push_back(
      aggregator_with({"rule=multi_krum", "m=9", "pre=['bucketing']", "bucket_size=3"}));
  for (auto& chain : chains) {
    for (int faulty = 0; faulty <= 3; ++faulty) {
      INFO(chain.name() << " with f = " << faulty);
      const int count = chain.rows_needed(faulty);
      CHECK(!chain.objection(count, faulty));
      CHECK(chain.objection(count - 1, faulty));
      auto rows = random_rows(count, 5, faulty);
      for (int gone = 0; gone < count; rows[count - ++gone] = {})
        CHECK(chain({.rows = rows, .faulty = faulty}).has_value() == (gone <= faulty));
      CHECK(!chain({.rows = rows, .faulty = faulty}));
    }
  }
}

TEST_CASE("the screen keeps each weight and the trust with its row") {
  const auto rows = rows_of({{}, {1}, {2}, {30}, {40}});
  const std::vector<double> weights{9, 2, 0.5, 0, 1};
  CHECK(fetched(aggregator()({.rows = rows, .weights = weights, .faulty = 1})) == floats{10.75});
  auto monna = aggregator_with({"rule=monna"});
  CHECK(fetched(monna({.rows = rows, .faulty = 2, .trusted_row = 2})) == floats{11});
  CHECK(fetched(monna({.rows = rows, .faulty = 2, .trusted_row = 3})) == floats{24});
  CHECK(!monna({.rows = rows, .faulty = 2, .trusted_row = 0}));
  CHECK(screened(tensor::of(floats{1, std::nanf("")})).empty());
  CHECK(fetched(screened(tensor::of(floats{largest}))) == floats{largest});
}

TEST_CASE("the seed decides the draws") {
  const auto rows = random_rows(12, 200, 1);
  for (auto chain : {aggregator_with({"rule=condense"}),
                     aggregator_with({"rule=median", "pre=['bucketing']", "bucket_size=2"})}) {
    const auto first = fetched(chain({.rows = rows, .faulty = 2, .seed = 1}));
    CHECK(fetched(chain({.rows = rows, .faulty = 2, .seed = 1})) == first);
    CHECK(fetched(chain({.rows = rows, .faulty = 2, .seed = 2})) != first);
  }
}

TEST_CASE("the centre of centered_clipping goes with a copy and a checkpoint") {
  const auto rows = rows_of({{10}, {10}, {10}});
  const aggregator::input given{.rows = rows, .faulty = 1};
  const strings keys{"rule=centered_clipping", "tau=1"};
  auto original = aggregator_with(keys);
  require_near(fetched(original(given)), floats{1});
  auto copy = original;
  saved_state state;
  original.save(state);
  CHECK(!original({.rows = rows_of({{}, {}, {10}}), .faulty = 1}));
  auto restored = aggregator_with(keys);
  restored.restore(state, rows[0]);
  for (auto* same : {&original, &copy, &restored})
    require_near(fetched((*same)(given)), floats{2});
  require_mention(
      message_of<std::runtime_error>([&] { restored.restore(state, tensor::zeros(2)); }),
      "does not fit this run");
  saved_state nothing;
  auto median = aggregator_with({"rule=median"});
  median(given);
  median.save(nothing);
  CHECK(nothing.tensors().empty());
}

TEST_CASE("an aggregator knows its name, and what it needs") {
  CHECK(aggregator_with({}).is_plain_mean());
  CHECK(!aggregator_with({"pre=['arc']"}).is_plain_mean());
  CHECK(aggregator_with({"rule=median"}).name() == "median");
  CHECK(!aggregator_with({"rule=median"}).pivot());
  CHECK(aggregator_with({"rule=condense", "pivot=3"}).pivot() == 3);
  const auto objection = [](const strings& keys, int rows, int faulty) {
    return aggregator_with(keys).objection(rows, faulty).value_or("none");
  };
  CHECK(objection({"rule=krum", "pre=['nnm', 'bucketing']", "bucket_size=2"}, 12, 2) ==
        "nnm + bucketing + krum with f = 2 needs n = 13 or more, but n = 12");
  CHECK(objection({"rule=monna", "pivot=7"}, 7, 1) ==
        "monna with f = 1 and pivot = 7 needs n = 8 or more, but n = 7");
  CHECK(objection({"rule=mda", "max_subsets=454"}, 15, 3) ==
        "mda with f = 3 and n = 15 would search 455 subsets, but max_subsets is 454");
  CHECK(objection({"rule=mda", "max_subsets=455"}, 15, 3) == "none");
  require_mention(objection({"rule=smea"}, 1024, 511), "max_subsets is 1000000");
  CHECK(objection({"rule=median"}, 1025, 0) ==
        "median with f = 0 needs n = 1024 or fewer, but n = 1025");
  CHECK(objection({}, 65'536, 0) == "none");
}

TEST_CASE("a mistake in the keys of an aggregator is named") {
  require_mention(complaint_about({"rule=crum"}), R"(expected "mean", "median")");
  require_mention(complaint_about({"pre=nnm"}), "expected a list");
  require_mention(complaint_about({"pre=['nmm']"}), R"("nnm", "bucketing", "clipping" or "arc")");
  require_mention(complaint_about({"rule=condense", "p=0"}), "above 0 and at most 1");
  require_mention(complaint_about({"rule=aksel", "mode=half"}), R"("mid" or "n_minus_f")");
  require_mention(complaint_about({"rule=median", "iters=2"}),
                  R"(only for aggregation.rule = "geometric_median" or "centered_clipping")");
  require_mention(complaint_about({"pre=['nnm']", "bucket_size=2"}),
                  R"(has no effect, since it is only for "bucketing" in aggregation.pre)");
  require_mention(complaint_about({"rule=monna", "pre=['bucketing']"}),
                  "bucketing loses the row that monna trusts");
  require_mention(complaint_about({"max_nrom=2"}), "did you mean `max_norm`");
}

TEST_CASE("every chain gives on a GPU what it gives on the CPU", "[cuda]") {
  if (!has_gpu())
    return;
  const device gpu{.gpu = 0};
  for (auto& chain : all_chains()) {
    INFO(chain.name());
    const int count = std::max(9, chain.rows_needed(2));
    auto twin = chain;
    const auto result = chain({.rows = random_rows(count, 5003, 1, gpu), .faulty = 2});
    CHECK(result.value_or(tensor()).where() == gpu);
    require_near(fetched(result),
                 fetched(twin({.rows = random_rows(count, 5003, 1), .faulty = 2})));
  }
}

} // namespace starling::test::aggregator_tests
