#pragma once

#include <memory>
#include <string>
#include <vector>

#include <starling/actors/algorithms/aggregation/stage.hpp>

namespace starling::robust {

/// A stage under its name in the cluster file.
template <class Stage>
struct named {
  std::string name;
  std::shared_ptr<const Stage> stage;

  const Stage* operator->() const { return stage.get(); }
};

/// What the keys `rule` and `pre` are if the file does not give them.
struct default_stages {
  std::string rule = "mean";
  std::vector<std::string> pre;
};

/// Those that are built in.
std::vector<std::string> rule_names();
std::vector<std::string> pre_aggregator_names();

/// The key `rule`, and that rule's own keys.
named<rule> read_rule(const config::section& keys, const std::string& usual);

/// The key `pre`, and the keys of those that it lists.
std::vector<named<pre_aggregator>> read_pre_aggregators(const config::section& keys,
                                                        const std::vector<std::string>& usual);

} // namespace starling::robust
