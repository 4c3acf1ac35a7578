#include <sched.h>

#include <starling/runtime/hosting/threads.hpp>

namespace starling {

int usable_cores() {
  cpu_set_t cores;
  sched_getaffinity(0, sizeof(cores), &cores);
  return CPU_COUNT(&cores);
}

void settle_threads(plan& run, int trainers) {
  auto& threads = run.cluster.run.threads;
  if (!threads) {
    threads = std::max(1, usable_cores() / std::max(1, trainers));
    run.file.table("run").per_node().record("threads", *threads);
  }
  configure_libtorch(static_cast<int>(*threads));
}

} // namespace starling
