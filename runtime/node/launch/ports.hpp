#pragma once

#include <optional>

#include <starling/config/cluster.hpp>

// A port that other machines can reach needs TLS, or the user's word that the network is safe.

namespace starling {

struct plan;

/// Why the node may not listen where its table says, if so.
std::optional<config::error> objection_to_listening(const plan& run, const config::node& spec);

/// Why the metrics may not be served where the file says, if so.
std::optional<config::error> objection_to_metrics(const plan& run);

} // namespace starling
