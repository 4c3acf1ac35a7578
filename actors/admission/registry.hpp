#pragma once

#include <starling/actors/admission/rule.hpp>
#include <starling/config/cluster.hpp>

namespace starling {

/// Reads [staleness] and [aggregation] for the protocol that `cluster` has.
rule_factory read_admission_rule(config::document& file, const config::cluster& cluster);

} // namespace starling
