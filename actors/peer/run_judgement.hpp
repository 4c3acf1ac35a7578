#pragma once

#include <starling/actors/protocol/observer.hpp>

namespace starling::gossip {

/// How a run of so many `peers` has ended, by the final reports that its collector has.
ending judge_run(const std::map<int, peer_report>& reports, int peers, const observer& host);

} // namespace starling::gossip
