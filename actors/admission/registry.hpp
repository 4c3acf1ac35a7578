#pragma once

#include <starling/actors/admission/rule.hpp>
#include <starling/actors/aggregation/defence.hpp>

namespace starling {

/// Reads [staleness] and the quorum, for the protocol that `cluster` has.
rule_factory read_admission_rule(config::document& file, const config::cluster& cluster,
                                 const defence& guard);

} // namespace starling
