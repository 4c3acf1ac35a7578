#pragma once

#include <starling/config/forms.hpp>

namespace starling::cli {

/// Makes Ctrl-C, SIGTERM and a hang-up set a flag. If the process is still there two seconds later,
/// another such signal ends it at once. Call this before any thread starts. A `supervised` process
/// leaves the terminal's signals to its parent.
void catch_signals(bool supervised);

bool is_interrupted();
/// Whether that was by SIGTERM.
bool is_terminated();

/// Exits with `code` after `limit`, should shutting down get stuck.
void exit_within(duration limit, int code);

} // namespace starling::cli
