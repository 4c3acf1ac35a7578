#pragma once

#include <string>

#include <nlohmann/json_fwd.hpp>

namespace starling {

/// A `status_board`'s status in Prometheus's text format. What is unknown is left out.
std::string exposition_of(const nlohmann::json& status);

} // namespace starling
