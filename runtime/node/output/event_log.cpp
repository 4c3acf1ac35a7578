#include <starling/actors/faults/fault_schedule.hpp>
#include <starling/runtime/node/output/event_log.hpp>
#include <starling/runtime/node/output/summary.hpp>
#include <starling/runtime/node/plan/plan.hpp>
#include <starling/runtime/storage/folder/atomic_file.hpp>
#include <starling/runtime/storage/folder/node_store.hpp>
#include <starling/runtime/system/log.hpp>

namespace starling {

event_log::event_log(const plan& run, const std::vector<config::node>& hosted, node_store& store,
                     line_log& metrics, bool announces_start)
    : nodes_(run.cluster), store_(store), metrics_(metrics), announces_start_(announces_start) {
  for (const fault_schedules faults(run.faults); const auto& spec : hosted) {
    has_owner_ |= spec.owners().count > 0;
    for (const auto who : members_of(spec))
      for (const auto& [kind, count] : faults.of(who)->counts)
        faults_to_come_[{kind, who}] = count;
  }
}

void event_log::record(const timed_event& item) {
  const auto& news = item.news;
  if (news.kind == event_kind::fault)
    --faults_to_come_[{news.planned.value().kind, news.subject}];
  // By the time of these events, the nodes agree on the run's id.
  if (news.kind == (has_owner_ ? event_kind::started : event_kind::found))
    logger().debug("this is run {}", to_hex(store_.run()));
  if (has_owner_ && news.kind == event_kind::found)
    return; // The server in this process logs that the worker has joined.
  has_started_ |= news.kind == event_kind::started;
  const auto usual = is_routine(news) ? spdlog::level::debug : spdlog::level::info;
  logger().log(news.is_trouble ? spdlog::level::warn : usual, "{} {}", title_of(news.subject),
               news.text);
  if (has_owner_ || news.planned)
    metrics_.append(to_json(item));
}

// The file does not show which machine of an open group a rank stands for.
std::string event_log::title_of(member who) const {
  const auto home = who.kind != role::server && who.rank >= nodes_.listed_trainers()
                        ? nodes_.node_of_trainer(who.rank)
                        : std::nullopt;
  return to_string(who) + (home ? " (" + home->name + ")" : "");
}

// A line for each of the workers that join before the start would flood the terminal.
bool event_log::is_routine(const event& news) const {
  return (news.kind == event_kind::joined && !has_started_) ||
         (news.kind == event_kind::started && !announces_start_);
}

void event_log::warn_of_missed_faults() const {
  const auto missed =
      std::ranges::find_if(faults_to_come_, [](const auto& next) { return next.second > 0; });
  if (missed != faults_to_come_.end())
    logger().warn("the run was over before the planned {} of {}; lower that fault's `at`",
                  name_of(missed->first.first), to_string(missed->first.second));
}

} // namespace starling
