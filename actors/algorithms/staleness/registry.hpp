#pragma once

#include <starling/actors/algorithms/aggregation/robust_aggregation.hpp>
#include <starling/actors/algorithms/staleness/rule.hpp>

namespace starling {

/// Those that are built in.
std::vector<std::string> staleness_rule_names();

/// Reads [staleness] and the quorum, for the protocol that `cluster` has.
rule_factory read_admission_rule(config::document& file, const config::cluster& cluster,
                                 const robust_aggregation& aggregation);

} // namespace starling
