#pragma once

#include <starling/runtime/node/hosting/options.hpp>

namespace starling::cli {

/// Makes Ctrl-C, SIGTERM and a hang-up a request to stop. If the process is still there two seconds
/// later, another such signal ends it at once. Call this before any thread starts. A `supervised`
/// process leaves the terminal's signals to its parent.
void catch_signals(bool supervised);

/// Once a signal has come. After SIGTERM, the process may be back.
std::optional<stop_request> signalled_stop();

/// Exits with `code` after `limit`, should shutting down get stuck.
void exit_within(duration limit, int code);

} // namespace starling::cli
