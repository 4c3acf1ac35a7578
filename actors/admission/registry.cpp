#include <starling/actors/admission/asap.hpp>
#include <starling/actors/admission/bounded.hpp>
#include <starling/actors/admission/dasgd.hpp>
#include <starling/actors/admission/quorum.hpp>
#include <starling/actors/admission/registry.hpp>
#include <starling/actors/admission/sa_asgd.hpp>

namespace starling {
namespace {

using rule_reader = rule_factory (*)(const config::section&, const config::cluster&);

/// Each staleness rule's name, reader and keys. The first is the default.
std::vector<config::choice<rule_reader>> staleness_rules() {
  return {
      {"sa_asgd", sa_asgd_rule::read, {"softsync"}},
      {"none", bounded_rule::read_unlimited},
      {"bounded", bounded_rule::read, {"limit"}},
      {"asap", asap_rule::read, {"limit", "amplitude", "cdf"}},
      {"dasgd", dasgd_rule::read, {"carry"}},
  };
}

} // namespace

rule_factory read_admission_rule(config::document& file, const config::cluster& cluster) {
  const bool sync = cluster.protocol.kind == config::protocol_kind::sync;
  const auto staleness = file.table("staleness").only_with(!sync, R"(protocol.kind = "async")");
  const auto aggregation = file.table("aggregation");
  aggregation.get("rule", config::one_of{{"mean"}}, "mean");
  // Both are read, so that the keys of the other protocol are known, and reported as such.
  auto async_rule = staleness.choose("rule", staleness_rules())(staleness, cluster);
  auto sync_rule =
      quorum_rule::read(aggregation.only_with(sync, R"(protocol.kind = "sync")"), cluster);
  return sync ? sync_rule : async_rule;
}

} // namespace starling
