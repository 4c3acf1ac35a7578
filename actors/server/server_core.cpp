#include <starling/actors/server/server_core.hpp>

namespace starling {

server_core::server_core(server_setup setup)
    : out(std::move(setup.out)),
      host(std::move(setup.host)),
      timing(setup.timing),
      workers(setup.training.workers, setup.min_workers, timing,
              setup.training.guard.rows_needed()),
      servers(roster::of_servers(setup.servers, out.self(), timing)),
      training(std::move(setup.training), std::move(setup.start)),
      application(setup.application),
      newer_checkpoint(std::move(setup.newer_checkpoint)) {
  if (setup.resume_from)
    restore(*setup.resume_from);
}

std::optional<int> server_core::first_scorer() const {
  const auto found = std::ranges::find_if(scorers, [&](int rank) { return workers.is_live(rank); });
  return found == scorers.end() ? std::nullopt : std::optional(*found);
}

void server_core::tell_live(const roster& whom, const packet& message) {
  for (const auto other : whom.live_others())
    out.send(other, message);
}

void server_core::announce(member subject, event_kind kind, std::string text,
                           bool is_trouble) const {
  host->happened(
      {.kind = kind, .subject = subject, .text = std::move(text), .is_trouble = is_trouble});
}

status_report server_core::status(std::string_view own_state, bool is_backup) const {
  status_report report{.own = {.who = out.self(),
                               .state = own_state,
                               .steps = training.version(),
                               .bytes = static_cast<int64_t>(bytes_down())},
                       .step = training.version(),
                       .is_backup = is_backup};
  for (int other = 0; other < servers.size(); ++other)
    if (other != rank())
      report.others.push_back(servers.status(other));
  for (int worker = 0; const auto& record : training.records()) {
    auto& own = report.others.emplace_back(workers.status(worker++));
    own.steps = record.applied;
    own.suspicion = record.suspected.score();
    int64_t rejected = 0;
    for (const auto& [reason, count] : record.rejected)
      rejected += count;
    own.rejected = rejected;
    if (const auto summary = record.staleness.summarise({}))
      own.staleness = summary->mean;
  }
  return report;
}

saved_state server_core::save() const {
  auto state = training.save();
  workers.save(state);
  state.put("bytes_down", {static_cast<int64_t>(bytes_down())});
  host->stamp(rank(), state);
  return state;
}

void server_core::checkpoint() {
  checkpoint_step = training.version();
  host->checkpointed(out.self(), save());
}

void server_core::restore(const saved_state& in) {
  training.restore(in);
  workers.restore(in);
  bytes_down_offset_ = static_cast<uint64_t>(in.number("bytes_down")) - out.bytes_sent();
}

} // namespace starling
