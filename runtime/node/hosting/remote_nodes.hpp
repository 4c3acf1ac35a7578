#pragma once

#include <starling/runtime/node/hosting/node.hpp>

namespace starling {

/// Who the node is, and whom it exchanges messages with. The listeners and the callbacks are left
/// to the caller.
wire::endpoint_settings endpoint_settings_of(const plan& run, const node_role& part);

/// An id for a process or an incarnation. It is not from the seed, since it must differ each time
/// that the same file is run.
uint64_t fresh_identity();

} // namespace starling
