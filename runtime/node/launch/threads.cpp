#include <starling/runtime/node/launch/node_choice.hpp>
#include <starling/runtime/node/launch/threads.hpp>
#include <starling/runtime/system/cores.hpp>

namespace starling {
namespace {

/// The limit of run.threads. A higher number would make the run's cluster.toml unreadable.
constexpr int threads_max = 1024;

// A batch script often sets OMP_NUM_THREADS to all its cores. Trainers must then share those.
int threads_for_each_of(int trainers) {
  const auto requested = requested_threads();
  const int share = std::max(usable_cores(), requested.value_or(1)) / std::max(1, trainers);
  return std::clamp(share, 1, std::min(requested.value_or(threads_max), threads_max));
}

} // namespace

void settle_threads(plan& run, int trainers) {
  auto& threads = run.cluster.run.threads;
  if (!threads) {
    threads = threads_for_each_of(trainers);
    run.file.table("run").per_node().record("threads", *threads);
  }
  run.task.backend->configure_libtorch(static_cast<int>(*threads));
}

std::optional<int64_t> threads_in_application(const plan& run, const config::node& self) {
  if (run.cluster.run.threads || requested_threads() || !is_limited_by_quota())
    return run.cluster.run.threads;
  return std::min(run.task.backend->libtorch_threads(),
                  threads_for_each_of(trainers_beside(run, self)));
}

} // namespace starling
