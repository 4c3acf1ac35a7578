#include <starling/actors/server/server_report.hpp>
#include <starling/config/text.hpp>

namespace starling {
namespace {

constexpr int records_in_tick_max = 10'000;
constexpr int distrusted_records_in_tick_max = 100;

} // namespace

status_report server_status(const pipeline& training, const communicator& comm,
                            const checkpointer& counts) {
  status_report report{.own = {.who = comm.self(),
                               .steps = training.progress(),
                               .bytes = static_cast<int64_t>(counts.bytes_down())},
                       .others = comm.status_of_others(),
                       .step = training.progress()};
  for (auto& other : report.others) {
    if (other.who.kind != role::worker)
      continue;
    const auto& record = training.records().at(other.who.rank);
    other.bytes = static_cast<int64_t>(counts.bytes_from(other.who));
    other.steps = record.applied;
    other.computing = record.computing;
    other.waiting = record.waiting;
    other.step_time = record.step_time;
    other.suspicion = record.suspected.score();
    int64_t rejected = 0;
    for (const auto& [reason, count] : record.rejected)
      rejected += count;
    other.rejected = rejected;
    if (const auto summary = record.staleness.summarise({}))
      other.staleness = summary->mean;
  }
  return report;
}

void metrics_relay::pass_on(const user_metrics& message) {
  const int limit =
      training_.aggregation().is_on() ? distrusted_records_in_tick_max : records_in_tick_max;
  auto content = message.content;
  if (content.metrics.size() > metrics_record::metrics_max ||
      ++records_in_tick_[message.head.from] > limit)
    return;
  content.step = std::clamp<int64_t>(content.step, 0, training_.steps());
  for (auto& next : content.metrics)
    next.name = config::printable(next.name, metric::name_bytes_max);
  host_.metrics_logged(message.head.from, std::move(content));
}

} // namespace starling
