#include <utility>

#include <starling/runtime/node/plan/plan.hpp>
#include <starling/runtime/node/progress/checkpoint_interval.hpp>

namespace starling {

// Workers and loops with state save it whenever the run takes a checkpoint. The server cannot time
// that, so it counts each of their files as costing what its own does.
checkpoint_interval checkpoint_interval::of_process(const plan& run,
                                                    const std::vector<config::node>& hosted,
                                                    bool has_all_beside) {
  const auto& cluster = run.cluster;
  const bool trainers_save =
      cluster.model.is_external() || (cluster.workers_keep_state() && !run.gossip);
  int owners = 0;
  int trainers = 0;
  for (const auto& spec : has_all_beside ? cluster.nodes : hosted) {
    owners += spec.owners().count;
    trainers += spec.trainers().count;
  }
  return {cluster.run.checkpoint_every, owners + (trainers_save ? std::max(1, trainers) : 0)};
}

// Virtual time passes quickly, but its checkpoints go to a real disk. So they are frequent only if
// a planned fault can make a server or peer go back to one.
checkpoint_interval checkpoint_interval::of_simulation(const plan& run) {
  const bool has_backups = run.cluster.replication.kind == config::replication_kind::failover;
  const bool may_go_back = std::ranges::any_of(run.faults, [&](const fault& next) {
    return has_backups ||
           (next.kind == fault_kind::crash &&
            std::cmp_less(count_of(role::worker, next.targets), next.targets.size()));
  });
  if (may_go_back || run.cluster.run.checkpoint_every.is_given())
    return of_process(run, run.cluster.nodes, true);
  return config::interval{.time = longest};
}

duration checkpoint_interval::modelled_cost(const saved_state& state) {
  constexpr duration to_sync = std::chrono::milliseconds(5);
  constexpr duration for_a_byte = std::chrono::nanoseconds(2); // 500 MB/s.
  duration cost = to_sync;
  for (const auto& [name, values] : state.tensors())
    cost += for_a_byte * static_cast<int64_t>(values.size_bytes());
  return cost;
}

// The lower of the last two counts, so that one stall of the disk does not put off the next.
void checkpoint_interval::note_cost(duration cost) {
  const auto usual = std::min(cost, std::exchange(last_cost_, cost).value_or(cost));
  by_cost_ = std::clamp(std::min(100 * usual, longest) * files_, shortest, longest);
}

bool checkpoint_interval::is_due(moment last, moment now) const {
  if (given_.steps > 0) // A backup may skip the very step.
    return now.step / given_.steps > last.step / given_.steps;
  return now.time - last.time >= (given_.is_given() ? given_.time : by_cost_);
}

} // namespace starling
