#pragma once

#include <starling/config/nodes.hpp>

// How many threads LibTorch gives each trainer.

namespace starling {

struct plan;

/// Shares out the cores among so many trainers, and gives none more than OMP_NUM_THREADS, unless
/// the file says how many threads each gets. That holds for all of LibTorch in this process.
void settle_threads(plan& run, int trainers);

/// The same for a node inside an application, whose own setting stays unless the file gives one or
/// it is more than a container's CPU quota allows. PyTorch itself follows OMP_NUM_THREADS.
std::optional<int64_t> threads_in_application(const plan& run, const config::node& self);

} // namespace starling
