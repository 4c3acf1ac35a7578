#pragma once

#include <starling/config/cluster.hpp>

namespace starling::config {

/// [streaming], if it is on. `shape` has the other tables.
std::optional<streaming_table> read_streaming(document& file, const cluster& shape);

} // namespace starling::config
