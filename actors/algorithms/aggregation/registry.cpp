#include <algorithm>

#include <fmt/format.h>

#include <starling/actors/algorithms/aggregation/center_rules.hpp>
#include <starling/actors/algorithms/aggregation/coordinate_rules.hpp>
#include <starling/actors/algorithms/aggregation/krum_rules.hpp>
#include <starling/actors/algorithms/aggregation/pre_aggregators.hpp>
#include <starling/actors/algorithms/aggregation/registry.hpp>
#include <starling/actors/algorithms/aggregation/spread_rules.hpp>
#include <starling/actors/algorithms/extensions/adapters.hpp>

namespace starling::robust {
namespace {

template <class Stage>
using reader = std::shared_ptr<const Stage> (*)(const config::section&);

template <class Class>
using kind_of = std::conditional_t<std::is_base_of_v<rule, Class>, rule, pre_aggregator>;

/// A stage with keys of its own reads them in its constructor.
template <class Class>
std::shared_ptr<const kind_of<Class>> make([[maybe_unused]] const config::section& keys) {
  if constexpr (std::is_default_constructible_v<Class>)
    return std::make_shared<Class>();
  else
    return std::make_shared<Class>(keys);
}

/// Each rule's name, class and keys.
std::vector<config::choice<reader<rule>>> rules() {
  return {
      {"mean", make<mean_rule>},
      {"median", make<median_rule>},
      {"trimmed_mean", make<trimmed_mean_rule>},
      {"meamed", make<meamed_rule>},
      {"krum", make<krum_rule>},
      {"multi_krum", make<multi_krum_rule>, {"m"}},
      {"bulyan", make<bulyan_rule>},
      {"mda", make<mda_rule>, {"max_subsets"}},
      {"aksel", make<aksel_rule>, {"mode"}},
      {"condense", make<condense_rule>, {"p", "pivot"}},
      {"geometric_median", make<geometric_median_rule>, {"nu", "iters"}},
      {"centered_clipping", make<centered_clipping_rule>, {"tau", "iters"}},
      {"monna", make<monna_rule>, {"pivot"}},
      {"caf", make<caf_rule>},
      {"smea", make<smea_rule>, {"max_subsets"}},
  };
}

std::vector<config::choice<reader<pre_aggregator>>> pre_aggregators() {
  return {
      {"nnm", make<nnm>},
      {"bucketing", make<bucketing>},
      {"clipping", make<clipping>},
      {"arc", make<arc>},
  };
}

} // namespace

std::vector<std::string> rule_names() {
  return names_of(rules());
}

std::vector<std::string> pre_aggregator_names() {
  return names_of(pre_aggregators());
}

named<rule> read_rule(const config::section& keys, const std::string& usual) {
  using customs = config::registered<custom_rule>;
  const auto chosen = keys.pick("rule", customs::after(rules(), reader<rule>{}), usual);
  return {.name = chosen.name,
          .stage = chosen.meaning != nullptr ? chosen.meaning(keys)
                                             : adapted(customs::read(keys, chosen.name))};
}

std::vector<named<pre_aggregator>> read_pre_aggregators(const config::section& keys,
                                                        const std::vector<std::string>& usual) {
  const config::list_of<config::one_of> form{.item = {pre_aggregator_names()}, .size_max = 8};
  const auto names = keys.get("pre", form, usual);
  std::vector<named<pre_aggregator>> steps(names.size());
  // All are read, so that the keys of those not listed are known, and reported as such.
  for (const auto& option : pre_aggregators()) {
    const auto stage = option.meaning(
        keys.only_with(std::ranges::count(names, option.name) > 0,
                       fmt::format(R"("{}" in {})", option.name, keys.path_of("pre"))));
    for (size_t place = 0; place < names.size(); ++place)
      if (names[place] == option.name)
        steps[place] = {.name = option.name, .stage = stage};
  }
  return steps;
}

} // namespace starling::robust
