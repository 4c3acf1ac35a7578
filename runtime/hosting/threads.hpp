#pragma once

#include <starling/runtime/plan.hpp>

// How many threads a process computes on.

namespace starling {

/// Those that this process may run on.
int usable_cores();

/// Shares out the cores among so many trainers, unless the file says how many threads each gets.
/// That holds for all of LibTorch in this process.
void settle_threads(plan& run, int trainers);

} // namespace starling
