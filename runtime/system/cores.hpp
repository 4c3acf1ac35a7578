#pragma once

#include <optional>

// How much of the machine this process is meant to compute on.

namespace starling {

/// The cores that this process may run on, or fewer under a container's CPU quota.
int usable_cores();

/// Whether such a quota is what limits them.
bool is_limited_by_quota();

/// What OMP_NUM_THREADS asks for, if it is set.
std::optional<int> requested_threads();

/// Keeps the kernels that the calling thread runs to so many threads: by default to OMP_NUM_THREADS
/// or `usable_cores`. OpenMP knows nothing of quotas, and has this setting for each thread.
void limit_kernel_threads(std::optional<int> count = std::nullopt);

} // namespace starling
