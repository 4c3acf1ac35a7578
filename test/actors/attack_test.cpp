#include <numeric>

#include <starling/test/support/catch.hpp>
#include <starling/test/support/robust.hpp>

namespace starling::test::attack_tests {
namespace {

using strings = std::vector<std::string>;

strings all_attacks() {
  return {"reverse",    "random",   "drop",  "sign_flip", "ipm", "alie",
          "opt_ipm",    "opt_alie", "mimic", "gaussian",  "inf", "nan",
          "label_flip", "silent",   "stale", "equivocate"};
}

strings attacks_where(bool (attack::*holds)() const, bool wanted = true) {
  auto names = all_attacks();
  std::erase_if(names, [&](const std::string& name) {
    return (attack_with({"attack=" + name}).*holds)() != wanted;
  });
  return names;
}

double mean_power(const tensor& values, int power) {
  double sum = 0;
  for (const float value : values.values())
    sum += std::pow(value, power);
  return sum / static_cast<double>(values.size());
}

void check_every_attack(device where) {
  const auto honest = random_rows(5, 33, 1, where);
  const auto server_rule = aggregator_with({"rule=median"});
  for (const auto& name : all_attacks()) {
    INFO(name);
    const auto chosen = attack_with({"attack=" + name});
    const auto forged = chosen.forge({.own = honest[0],
                                      .first = honest[1].to({}),
                                      .honest = honest,
                                      .server_rule = &server_rule,
                                      .faulty = 2,
                                      .copies = 2});
    CHECK(chosen.name() == name);
    CHECK(forged.size() == 33);
    CHECK(forged.where() == where);
    CHECK(kernels::all_finite(forged) == (name != "inf" && name != "nan"));
  }
  CHECK(fetched(honest[0]) == fetched(random_rows(1, 33, 1)[0]));
}

} // namespace

TEST_CASE("each attack knows whom it suits and what it needs") {
  CHECK(attacks_where(&attack::suits_workers, false) == strings{"stale", "equivocate"});
  CHECK(attacks_where(&attack::suits_servers) ==
        strings{"reverse", "random", "drop", "inf", "nan", "silent", "stale", "equivocate"});
  CHECK(attacks_where(&attack::needs_honest) ==
        strings{"sign_flip", "ipm", "alie", "opt_ipm", "opt_alie", "mimic"});
  CHECK(attacks_where(&attack::flips_labels) == strings{"label_flip"});
  CHECK(attacks_where(&attack::is_silent) == strings{"silent"});
  CHECK(attacks_where(&attack::equivocates) == strings{"equivocate"});
}

TEST_CASE("each attack forges a vector like its own, and leaves that alone") {
  check_every_attack({});
}

TEST_CASE("each attack forges on a GPU too", "[cuda]") {
  if (has_gpu())
    check_every_attack({.gpu = 0});
}

TEST_CASE("the plain attacks follow their formulas") {
  const auto honest = rows_of({{1}, {3}, {5}});
  const auto forged = [&](const strings& keys) {
    return fetched(
        attack_with(keys).forge({.own = honest[2], .first = honest[0], .honest = honest}));
  };
  CHECK(forged({"attack=reverse"}) == floats{-500});
  CHECK(forged({"attack=sign_flip"}) == floats{-3});
  CHECK(forged({"attack=ipm"}) == floats{-6});
  CHECK(forged({"attack=alie"}) == floats{6});
  CHECK(forged({"attack=mimic", "target=4"}) == floats{3});
  CHECK(forged({"attack=stale"}) == floats{1});
  CHECK(forged({"attack=label_flip"}) == floats{5});
  CHECK(flipped_label(3, 10) == 6);
}

TEST_CASE("the random attacks have their distributions, and follow the seed") {
  const auto ones = tensor::of(floats(50'001, 1));
  const auto forged = [&](const strings& keys, uint64_t seed = 1) {
    return attack_with(keys).forge({.own = ones, .seed = seed});
  };
  CHECK(is_near(mean_power(forged({"attack=random"}), 1), 0.5, 0.01));
  CHECK(is_near(mean_power(forged({"attack=drop"}), 1), 0.7, 0.01));
  const auto noise = forged({"attack=gaussian", "mu=1", "sigma=2"});
  CHECK(is_near(mean_power(noise, 1), 1, 0.05));
  CHECK(is_near(mean_power(noise, 2), 5, 0.15));
  for (const auto* key : {"attack=random", "attack=drop", "attack=gaussian", "attack=equivocate"}) {
    CHECK((fetched(forged({key}, 1)) == fetched(forged({key}, 1))));
    CHECK((fetched(forged({key}, 1)) != fetched(forged({key}, 2))));
  }
}

TEST_CASE("a search makes do with too few honest rows, and leaves the defence as it was") {
  const auto honest = random_rows(2, 9, 1);
  for (const auto& name : robust::rule_names()) {
    INFO(name);
    const auto server_rule = aggregator_with({"rule=" + name});
    const auto forged = attack_with({"attack=opt_alie"})
                            .forge({.own = honest[0],
                                    .honest = honest,
                                    .server_rule = &server_rule,
                                    .faulty = 2,
                                    .copies = 2});
    CHECK(kernels::all_finite(forged));
    saved_state state;
    server_rule.save(state);
    CHECK(state.tensors().empty());
  }
}

TEST_CASE("a search that the rule refuses falls back on the plain attack") {
  const auto honest = random_rows(6, 9, 1);
  const auto server_rule = aggregator_with({"rule=mda", "max_subsets=1"});
  const attack::input given{
      .own = honest[0], .honest = honest, .server_rule = &server_rule, .faulty = 2, .copies = 2};
  CHECK(fetched(attack_with({"attack=opt_ipm"}).forge(given)) ==
        fetched(attack_with({"attack=ipm"}).forge(given)));
}

TEST_CASE("a mistake in the keys of an attack is named") {
  const auto complaint_about = [](const strings& keys) {
    return message_of<config::error>([&] { attack_with(keys); });
  };
  require_mention(complaint_about({}), "fault.attack: is missing");
  require_mention(complaint_about({"attack=lie"}), R"(expected "reverse", "random")");
  require_mention(complaint_about({"attack=opt_ipm", "tau=2"}),
                  R"(only for fault.attack = "ipm" or "alie")");
  require_mention(complaint_about({"attack=opt_ipm", "delta=0"}), "would never move");
  require_mention(complaint_about({"attack=opt_alie", "ratio=0.5"}), "above 0.5 and below 1");
  require_mention(complaint_about({"attack=label_flip", "classes=10"}), "unknown key");
}

} // namespace starling::test::attack_tests
