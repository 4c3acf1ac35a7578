#include <utility>

#include <starling/runtime/node/plan/plan.hpp>
#include <starling/runtime/node/progress/checkpoint_interval.hpp>

namespace starling {

// Workers and loops with state save it whenever the run takes a checkpoint. The server cannot time
// that, so it counts each of their files as costing what its own does.
checkpoint_interval checkpoint_interval::of_process(const plan& run,
                                                    const std::vector<config::node>& beside) {
  const auto& cluster = run.cluster;
  const bool trainers_save =
      cluster.model.is_external() || (cluster.workers_keep_state() && !run.gossip);
  int owners = 0;
  int trainers = 0;
  for (const auto& spec : beside) {
    owners += spec.owners().count;
    trainers += spec.trainers().count;
  }
  return {cluster.run.checkpoint_every, owners + (trainers_save ? std::max(1, trainers) : 0)};
}

// The lower of the last two costs is used, so that one stall of the disk delays no checkpoint.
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
